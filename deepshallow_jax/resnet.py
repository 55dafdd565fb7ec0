"""The atrous ResNet (Zhang et al., section 2.2)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from saljax_common.inference.devices import get_result_dtype
from saljax_common.nn import winograd

BLOCK_COUNTS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class ConvNorm(nn.Module):
    """A convolution, then batch norm with fixed statistics, folded into a scale and a bias.

    Attributes:
        features: The number of output channels.
        kernel_size: The kernel's height and width.
        stride: The convolution's stride.
        dilation: The kernel's dilation.
        initial_scale: The initial value of the scale.
        dtype: The compute dtype.
    """

    features: int
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    initial_scale: float = 1.0
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch y x features"]:
        """Returns the output for the features `x`, with height and width divided by `stride`."""
        initialize_scale = nn.initializers.constant(self.initial_scale)
        scale = self.param("scale", initialize_scale, (self.features,), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)

        def convolve_winograd(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
            return winograd.convolve_3x3(x, kernel, self.dilation)

        dtype = get_result_dtype(self.dtype)
        is_unstrided_3x3 = (self.kernel_size, self.stride) == (3, 1)
        use_winograd = is_unstrided_3x3 and winograd.is_faster_than_direct(x.shape)
        x = nn.Conv(
            self.features,
            (self.kernel_size, self.kernel_size),
            self.stride,
            padding=self.kernel_size // 2 * self.dilation,  # Symmetric, as in PyTorch.
            kernel_dilation=self.dilation,
            use_bias=False,
            kernel_init=nn.initializers.he_normal(),
            dtype=dtype,
            conv_general_dilated=convolve_winograd if use_winograd else None,
            name="conv",
        )(x)
        return (x * scale[None, None, None] + bias[None, None, None]).astype(dtype)


class ResidualBlock(nn.Module):
    """A basic or bottleneck residual block.

    Attributes:
        width: The number of channels of the 3×3 convolutions.
        bottleneck: Whether the branch is 1×1, 3×3 and 1×1, with 4 × `width` output channels.
        stride: The stride of the first 3×3 convolution.
        first_dilation: The dilation of that convolution. In a stage's first block, it is the
            previous stage's dilation.
        dilation: The dilation of a basic block's second convolution.
        dtype: The compute dtype.
    """

    width: int
    bottleneck: bool
    stride: int
    first_dilation: int
    dilation: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch y x features"]:
        """Returns the output for the features `x`, with height and width divided by `stride`."""
        strided_layer = (self.width, 3, self.stride, self.first_dilation)
        if self.bottleneck:
            layers = [(self.width, 1, 1, 1), strided_layer, (4 * self.width, 1, 1, 1)]
        else:
            layers = [strided_layer, (self.width, 3, 1, self.dilation)]
        branch = x
        for number, layer in enumerate(layers, 1):
            is_last = number == len(layers)
            # A new block is the identity, which keeps training stable without batch statistics.
            initial_scale = 0.0 if is_last else 1.0
            branch = ConvNorm(*layer, initial_scale, self.dtype, name=f"layer{number}")(branch)
            branch = branch if is_last else nn.relu(branch)
        if self.stride != 1 or x.shape[-1] != branch.shape[-1]:
            x = ConvNorm(branch.shape[-1], 1, self.stride, dtype=self.dtype, name="shortcut")(x)
        return nn.relu(x + branch)


class AtrousResNet(nn.Module):
    """A ResNet without its classifier, in which dilation replaces the last strides.

    Attributes:
        depth: 18, 50 or 101.
        output_stride: The ratio of the input's size to the output's: 8 or 16.
        dtype: The compute dtype.
    """

    depth: int = 101
    output_stride: int = 8
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, image: Float[Array, "batch h w 3"], keys: Array | None = None
    ) -> Float[Array, "batch y x channels"]:
        """Computes the features of a batch.

        Args:
            image: Floats [batch, h, w, 3]: RGB in [0, 1], minus ImageNet's means
                (0.485, 0.456, 0.406), divided by its standard deviations (0.229, 0.224, 0.225).
            keys: Unused, because the network is deterministic.

        Returns:
            Floats [batch, h / output_stride, w / output_stride, channels], with sizes rounded up.
            There are 512 channels at depth 18, and 2048 otherwise.
        """
        x = nn.relu(ConvNorm(64, 7, 2, dtype=self.dtype, name="stem")(image))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        dilation = 1
        for stage, block_count in enumerate(BLOCK_COUNTS[self.depth]):
            for index in range(block_count):
                first_dilation, stride = dilation, 2 if stage and not index else 1
                if stride == 2 and 4 * 2**stage > self.output_stride:
                    stride, dilation = 1, 2 * dilation
                x = ResidualBlock(
                    64 * 2**stage,
                    self.depth > 18,
                    stride,
                    first_dilation,
                    dilation,
                    self.dtype,
                    name=f"stage{stage + 1}_{index}",
                )(x)
        return x
