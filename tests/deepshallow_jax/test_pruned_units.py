import jax
import numpy as np
import pytest

from deepshallow_jax import Dinov2
from deepshallow_jax.pruned_units import remove_pruned_units

BACKBONE = Dinov2(width=128, depth=4, heads=2)
IMAGE = np.random.default_rng(0).normal(size=(1, 28, 28, 3)).astype(np.float32)


@jax.jit
def compute_features(params):
    return BACKBONE.apply({"params": params["backbone"]}, IMAGE)


@pytest.fixture(scope="module")
def pruned_params():
    rng, shapes = np.random.default_rng(0), jax.eval_shape(BACKBONE.init, jax.random.key(0), IMAGE)
    blocks = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(x.dtype), shapes["params"])
    blocks["block0"]["out"]["kernel"][:64] = 0
    blocks["block1"]["out"]["kernel"][:63] = 0  # The head's last channel is still active.
    blocks["block2"]["fc2"]["kernel"][::4] = 0
    blocks["block3"]["fc2"]["kernel"][:] = 0
    return {"backbone": blocks}


def test_removing_pruned_units_preserves_features(pruned_params):
    compact_params = remove_pruned_units(pruned_params)
    blocks = [compact_params["backbone"][f"block{index}"] for index in range(4)]
    widths = [(len(block["qkv"]["bias"]), len(block["fc1"]["bias"])) for block in blocks]
    assert widths == [(192, 512), (384, 512), (384, 384), (384, 512)]
    np.testing.assert_allclose(
        compute_features(compact_params), compute_features(pruned_params), atol=1e-5
    )


def test_pruned_units_receive_gradients(pruned_params):
    grads = jax.jit(jax.grad(lambda params: compute_features(params).sum()))(pruned_params)[
        "backbone"
    ]
    assert np.all(grads["block0"]["out"]["kernel"][:64].any(axis=1))
    assert np.all(grads["block2"]["fc2"]["kernel"][::4].any(axis=1))
