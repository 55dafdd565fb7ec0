"""The paper's heads: four dilated convolutions (section 2.2) and the shallow net (section 2.3)."""

import functools
import itertools
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from saljax_common.inference.devices import get_result_dtype
from saljax_common.nn import matmul

DILATION_RATES = (6, 12, 18, 24)


class DilatedConv(nn.Module):
    """A dilated 3×3 convolution to two logits: background, then salient.

    It is computed as one matmul for all nine taps and nine shifted sums, because XLA's convolution
    is slow with a large dilation and few output channels.

    Attributes:
        dilation: The kernel's dilation.
        dtype: The compute dtype.
    """

    dilation: int = 1
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch 2 h w"]:
        """Returns the float32 logits [batch, 2, h, w] of the features `x`."""
        _, height, width, channels = x.shape
        kernel = self.param(
            "kernel", nn.initializers.normal(1e-3), (3, 3, channels, 2), jnp.float32
        )
        logits = self.param("bias", nn.initializers.zeros, (2,), jnp.float32)[None, :, None, None]
        taps = matmul.einsum("ijco,bhwc->ijobhw", kernel, x, self.dtype)
        taps = jnp.pad(taps, [(0, 0)] * 4 + [(self.dilation, self.dilation)] * 2)
        for i, j in itertools.product(range(3), repeat=2):
            top, left = i * self.dilation, j * self.dilation
            tap = taps[i, j, :, :, top : top + height, left : left + width]
            logits = logits + tap.swapaxes(0, 1).astype(jnp.float32)
        return logits


class AtrousHead(nn.Module):
    """DeepLab v2's head: the sum of 3×3 convolutions at four dilation rates.

    Attributes:
        output_stride: The backbone's output stride. The rates are 6, 12, 18 and 24 at stride 8,
            and half as large at stride 16.
        dtype: The compute dtype.
    """

    output_stride: int = 8
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, features: Float[Array, "batch h w c"]) -> Float[Array, "batch h w"]:
        """Predicts coarse logits.

        Args:
            features: The backbone's output, floats [batch, h, w, c].

        Returns:
            Float32 [batch, h, w]: the salient channel's logit minus the background channel's.
        """
        heads = [
            DilatedConv(rate * 8 // self.output_stride, self.dtype, name=f"rate{rate}")
            for rate in DILATION_RATES
        ]
        logits = jnp.sum(jnp.stack([head(features) for head in heads]), axis=0)
        return logits[:, 1] - logits[:, 0]


class ShallowNet(nn.Module):
    """Fuses the deep model's two softmax channels with an unsupervised prior map.

    Attributes:
        dtype: The compute dtype.
        xavier_mode: The fan that scales the initial kernels: "fan_avg", or Caffe's "fan_in".
    """

    dtype: Any = jnp.float32
    xavier_mode: Literal["fan_avg", "fan_in"] = "fan_avg"

    @nn.compact
    def __call__(
        self, deep: Float[Array, "batch h w"], prior: Float[Array, "batch h w"] | None
    ) -> Float[Array, "batch h w"]:
        """Predicts the fused logits.

        Args:
            deep: The deep model's logits, floats [batch, h, w], where positive is salient.
            prior: Floats [batch, h, w] in [0, 1], where 1 is salient, or None.

        Returns:
            Float32 logits [batch, h, w], where positive is salient.
        """
        channels = [nn.sigmoid(-deep), nn.sigmoid(deep), *([] if prior is None else [prior])]
        init = nn.initializers.variance_scaling(1.0, self.xavier_mode, "uniform")
        dtype = get_result_dtype(self.dtype)
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), kernel_init=init, dtype=dtype)
        hidden = nn.relu(conv(64, name="hidden")(jnp.stack(channels, axis=-1)))
        logits = conv(2, name="output")(hidden).astype(jnp.float32)
        return logits[..., 1] - logits[..., 0]
