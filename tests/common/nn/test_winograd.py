import jax
import numpy as np
import pytest

from saljax_common.nn import winograd


@pytest.mark.parametrize(
    ("height", "width", "dilation"), [(24, 24, 4), (8, 8, 1), (13, 7, 2), (1, 2, 4)]
)
def test_convolve_3x3_equals_direct_convolution(height, width, dilation):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, height, width, 5)).astype(np.float32)
    kernel = rng.normal(size=(3, 3, 5, 6)).astype(np.float32)
    layout = "NHWC", "HWIO", "NHWC"
    expected = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, [dilation] * 2, layout)
    result = jax.jit(winograd.convolve_3x3, static_argnums=2)(x, kernel, dilation)
    np.testing.assert_allclose(result, expected, atol=2e-4)
