"""The default model's heads: coarse logits from tokens, then upsampling guided by the image."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from saljax_common.inference.devices import get_result_dtype
from saljax_common.nn import matmul

TOKEN_WIDTH = 160
WIDTHS = (64, 32, 16)


class Residual(nn.Module):
    """A pre-activation residual block.

    Attributes:
        depth: The number of 3×3 convolutions in the residual branch.
        dtype: The compute dtype.
    """

    depth: int = 1
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch h w c"]:
        """Returns the features `x` plus the branch's output, in the shape of `x`."""
        branch, dtype = x, get_result_dtype(self.dtype)
        for index in range(self.depth):
            conv = nn.Conv(x.shape[-1], (3, 3), dtype=dtype, name=f"conv{index}")
            branch = conv(nn.relu(branch))
        return x + branch


class TokenHead(nn.Module):
    """Projects a backbone's features to tokens, and predicts 2 × 2 logits for each token.

    Attributes:
        dtype: The compute dtype.
    """

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, features: Float[Array, "batch g g c"]
    ) -> tuple[Float[Array, "batch g g width"], Float[Array, "batch 2*g 2*g"]]:
        """Predicts coarse logits.

        Args:
            features: The backbone's output, floats [batch, g, g, c] on a grid of g × g cells.

        Returns:
            The tokens for `Decoder`, floats [batch, g, g, TOKEN_WIDTH], and float32 logits
            [batch, 2g, 2g], where positive is salient.
        """
        x = matmul.make_dense(TOKEN_WIDTH, self.dtype, name="projection")(features)
        x = Residual(1, self.dtype, name="mix")(x)
        logits = pixel_shuffle(matmul.make_dense(4, self.dtype, name="output")(x))
        return x, logits[..., 0].astype(jnp.float32)


class Decoder(nn.Module):
    """Upsamples tokens 16-fold, in four steps of which the first three add image features.

    Attributes:
        dtype: The compute dtype.
    """

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, tokens: Float[Array, "batch g g width"], image: Float[Array, "batch 16*g 16*g c"]
    ) -> Float[Array, "batch 16*g 16*g"]:
        """Predicts a correction to the coarse logits.

        Args:
            tokens: The tokens from `TokenHead`, floats [batch, g, g, width].
            image: Floats [batch, 16g, 16g, c]: normalized RGB, followed by any prior.

        Returns:
            Float32 [batch, 16g, 16g], to be added to the upsampled coarse logits.
        """
        dtype = get_result_dtype(self.dtype)
        dense = functools.partial(nn.Dense, dtype=dtype)
        skips = [image]
        for width in reversed(WIDTHS):
            conv = nn.Conv(width, (4, 4), 2, padding=1, dtype=dtype, name=f"stem{width}")
            skips.append(nn.relu(conv(skips[-1])))
        x = tokens
        for width in WIDTHS:
            x = pixel_shuffle(dense(4 * width, name=f"up{width}")(x)) + skips.pop()
            x = Residual(1 if width == WIDTHS[-1] else 2, self.dtype, name=f"mix{width}")(x)
        correction = dense(4, kernel_init=nn.initializers.zeros, name="output")(x)
        return pixel_shuffle(correction)[..., 0].astype(jnp.float32)


def pixel_shuffle(x: Float[Array, "batch h w 4*c"]) -> Float[Array, "batch 2*h 2*w c"]:
    """Returns `x` with the channels of each cell rearranged into 2 × 2 cells (depth to space)."""
    batch, height, width, _ = x.shape
    rows = x.reshape(batch, height, width, 2, -1).transpose(0, 1, 3, 2, 4)
    return rows.reshape(batch, 2 * height, 2 * width, -1)
