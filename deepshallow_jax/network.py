"""The deep and the shallow model as one network (Zhang et al., figure 2), and its loss."""

from typing import Any, NotRequired, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped

from deepshallow_jax.backbones import PyramidFusion, apply_backbone, create_backbone
from deepshallow_jax.config import DECODER_PATCH_SIZE, NetworkConfig
from deepshallow_jax.decoder import Decoder, TokenHead
from deepshallow_jax.shallow import AtrousHead, ShallowNet
from saljax_common.errors import UsageError
from saljax_common.inference.devices import to_unit_range
from saljax_common.inference.network_stage import check_prior, resize_batch
from saljax_common.nn import modules

_IMAGENET_MEAN = np.array([[[[0.485, 0.456, 0.406]]]], np.float32)
_IMAGENET_STD = np.array([[[[0.229, 0.224, 0.225]]]], np.float32)

MAX_UPSAMPLED_INPUT_SIZE = 256
"""Up to this input size, a decoder's logits are upsampled twofold, which keeps edges sharp."""


class NetworkInputs(TypedDict):
    """A batch of inputs, each uint8 or floats in [0, 1].

    Attributes:
        image: RGB images.
        prior: Their prior maps, where high is salient, if the network takes a prior.
    """

    image: Shaped[ArrayLike, "*batch h w 3"]
    prior: NotRequired[Shaped[ArrayLike, "*batch h w"]]


class NetworkOutputs(TypedDict):
    """A batch of float32 maps in [0, 1], where 1 is salient.

    Attributes:
        saliency: The final maps.
        deep: The maps of the deep model alone, if they were requested.
    """

    saliency: Float[Array, "batch y x"]
    deep: NotRequired[Float[Array, "batch h w"]]


class DeepShallow(nn.Module):
    """A backbone, a head and an optional shallow net.

    Attributes:
        config: The architecture.
        dtype: The compute dtype.
    """

    config: NetworkConfig
    dtype: Any = jnp.float32

    def setup(self) -> None:
        """Creates the backbone that `config` names."""
        self.backbone = create_backbone(self.config, self.dtype)

    @nn.compact
    def __call__(
        self,
        image: Float[Array, "batch h w 3"],
        prior: Float[Array, "batch y x"] | None = None,
        keys: Array | None = None,
    ) -> dict[str, Float[Array, "batch h w"]]:
        """Computes the logits of a batch.

        Args:
            image: RGB floats [batch, h, w, 3] in [0, 1], of any size. Training uses squares of
                `config.input_size`.
            prior: If the config has a prior, its maps: floats [batch, y, x] in [0, 1], where 1 is
                salient.
            keys: In training, one random key for each image.

        Returns:
            Float32 logits [batch, h, w], where positive is salient: "deep", and "fused" if there
            is a shallow net.

        Raises:
            UsageError: If `image` has the wrong shape, `prior` does not match the config, or the
                backbone is not registered or violates its contract.
        """
        config, shape = self.config, image.shape[1:3]
        if image.ndim != 4 or image.shape[-1] != 3:
            raise UsageError(f"image must have shape [B, H, W, 3], got {list(image.shape)}.")
        check_prior(config.prior != "none", image, prior, f"the prior {config.prior!r}")
        image = (image - _IMAGENET_MEAN) / _IMAGENET_STD
        prior = None if prior is None else resize_batch(prior, *shape)
        features, *other_levels = apply_backbone(
            config.backbone, self.backbone, resize_square(image, config.size), keys
        )
        if other_levels:
            grid_size = (
                -(-config.size // DECODER_PATCH_SIZE) if config.shallow == "decoder" else None
            )
            fusion = PyramidFusion(grid_size, self.dtype, name="pyramid")
            features = fusion([features, *other_levels])
        if config.shallow == "decoder":
            tokens, coarse = TokenHead(self.dtype, name="head")(features)
            deep = resize_batch(coarse, *shape)
            guide = image if prior is None else jnp.concatenate([image, prior[..., None]], axis=-1)
            guide = resize_square(guide, DECODER_PATCH_SIZE * tokens.shape[1])
            correction = Decoder(self.dtype, name="shallow")(tokens, guide)
            return {"deep": deep, "fused": deep + resize_batch(correction, *shape)}
        coarse = AtrousHead(config.output_stride, self.dtype, name="head")(features)
        upsample = _resize_with_aligned_corners if config.caffe_conventions else resize_batch
        deep = upsample(coarse, *shape)
        if config.shallow == "none":
            return {"deep": deep}
        xavier_mode: Any = "fan_in" if config.caffe_conventions else "fan_avg"
        shallow_net = ShallowNet(self.dtype, xavier_mode, name="shallow")
        return {"deep": deep, "fused": shallow_net(deep, prior)}


def _resize_with_aligned_corners(maps: Float[Array, "batch h w"], height: int, width: int) -> Array:
    """Resizes `maps` bilinearly as Caffe's Interp does: the corner pixels' centers coincide."""

    def make_weights(input_size: int, output_size: int) -> np.ndarray:
        offsets = np.linspace(0, input_size - 1, output_size)[:, None] - np.arange(input_size)
        return np.maximum(1 - np.abs(offsets), 0).astype(np.float32)

    rows, columns = map(make_weights, maps.shape[1:], (height, width))
    return jnp.einsum("yh,bhw,xw->byx", rows, maps, columns, precision="highest")


def predict(
    params: Any,
    batch: NetworkInputs,
    config: NetworkConfig,
    dtype: Any = jnp.float32,
    with_deep: bool = False,
) -> NetworkOutputs:
    """Predicts the maps of a batch, as a pure function of the params, without RBD or MSSF.

    Args:
        params: The params of `DeepShallow(config)`.
        batch: "image", RGB [batch, h, w, 3], and, if the config has a prior, "prior"
            [batch, y, x]. Each is uint8, or floats in [0, 1].
        config: The network's architecture.
        dtype: The compute dtype.
        with_deep: Whether to also return "deep", the maps [batch, h, w] of the deep model alone.

    Returns:
        "saliency", float32 maps [batch, h, w] in [0, 1], where 1 is salient. With the decoder and a
        `config.input_size` of at most 256, they are [batch, 2h, 2w]; `Model.apply` resizes them.

    Raises:
        UsageError: If the image has the wrong shape, or the prior does not match `config`.

    >>> import jax, jax.numpy as jnp, deepshallow_jax, saljax
    >>> config, params = saljax.load_weights("deepshallow-vit")
    >>> batch = {"image": jnp.zeros((1, 120, 160, 3))}
    >>> jax.eval_shape(lambda: deepshallow_jax.predict(params, batch, config))["saliency"].shape
    (1, 240, 320)
    """
    logits, _ = modules.apply_module(
        DeepShallow(config, dtype), params, None, **jax.tree.map(to_unit_range, batch)
    )
    final_logits = config.sharpness * get_final_logits(logits)
    if config.shallow == "decoder" and config.input_size <= MAX_UPSAMPLED_INPUT_SIZE:
        _, height, width = final_logits.shape
        final_logits = resize_batch(final_logits, 2 * height, 2 * width)
    maps = NetworkOutputs(saliency=jax.nn.sigmoid(final_logits))
    if with_deep:
        maps["deep"] = jax.nn.sigmoid(logits["deep"])
    return maps


def resize_square(x: Float[Array, "batch h w *c"], size: int) -> Float[Array, "batch size size *c"]:
    """Returns the batch `x` resized to `size` × `size`, with an antialiased bilinear filter."""
    return resize_batch(x, size, size)


def get_final_logits(logits: dict[str, Array]) -> Array:
    """Returns the "fused" entry of a network's `logits`, or "deep" if it has no shallow net."""
    return logits.get("fused", logits["deep"])


def saliency_loss(
    logits: Float[Array, "h w"], mask: Float[Array, "h w"], iou_weight: float = 0.0
) -> Float[Array, ""]:
    """Computes mean per-pixel cross-entropy (the paper's loss), plus an optional soft IoU loss.

    Args:
        logits: One image's logits, floats [h, w], where positive is salient.
        mask: The target [h, w] in [0, 1], where 1 is salient.
        iou_weight: The weight of 1 − soft IoU.

    Returns:
        The scalar loss.

    >>> import jax.numpy as jnp, deepshallow_jax
    >>> print(f"{deepshallow_jax.saliency_loss(jnp.zeros((4, 4)), jnp.eye(4)):.3f}")
    0.693
    """
    cross_entropy = jnp.mean(jax.nn.softplus(logits) - logits * mask)
    saliency = jax.nn.sigmoid(logits)
    intersection = jnp.sum(saliency * mask)
    union = jnp.sum(saliency + mask) - intersection
    soft_iou = (intersection + 1) / (union + 1)  # It is 1 if the map and the mask are both empty.
    return cross_entropy + iou_weight * (1 - soft_iou)
