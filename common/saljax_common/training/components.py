"""Custom losses and augmentations: their registries, shape checks and digests."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from saljax_common.errors import UsageError
from saljax_common.inference.network_stage import hash_traced_function
from saljax_common.registries import get_registered_entry
from saljax_common.training.contracts import format_shapes, get_function_name, report_errors

Image = Float[Array, "size size 3"]
Mask = Float[Array, "size size"]
LossFunction = Callable[[Float[Array, "size size"], Mask], Any]
AugmentFunction = Callable[[PRNGKeyArray, Image, Mask], tuple[Image, Mask]]

_LOSSES: dict[str, LossFunction] = {}
_AUGMENTATIONS: dict[str, AugmentFunction] = {}


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """The inputs of a training task that a config cannot hold.

    Attributes:
        loss: Replaces the method's loss; see `register_loss`.
        augment: Replaces the method's augmentation; see `register_augmentation`.
        has_soft_masks: Whether a dataset's masks are soft, so that targets must not be binarized.
    """

    loss: LossFunction | None = None
    augment: AugmentFunction | None = None
    has_soft_masks: bool = False


DEFAULT_OPTIONS = TaskOptions()


def register_loss(name: str, loss: LossFunction) -> None:
    """Registers a custom loss.

    Args:
        name: The value of the config field `loss` that selects it.
        loss: A JAX function of one image's logits and its mask, both float32 [size, size]. The mask
            is in [0, 1], where 1 is salient. It returns a scalar, or an array that is averaged.

    >>> import optax, saljax
    >>> saljax.register_loss("focal", optax.sigmoid_focal_loss)
    """
    _LOSSES[name] = loss


def register_augmentation(name: str, augment: AugmentFunction) -> None:
    """Registers a custom augmentation.

    Args:
        name: The value of the config field `augmentation` that selects it.
        augment: A JAX function of a random key, one image [size, size, 3] and its mask
            [size, size], both float32 in [0, 1]. It returns a new image and mask of those shapes.
            A prior is transformed by a second call, with the same key and the prior as the mask.

    >>> import saljax
    >>> saljax.register_augmentation("negative", lambda key, image, mask: (1 - image, mask))
    """
    _AUGMENTATIONS[name] = augment


def get_loss(name: str) -> LossFunction | None:
    """Returns the loss that is registered as `name`, or None for "".

    Raises:
        UsageError: If `name` is not registered.
    """
    return get_registered_entry("loss", name, _LOSSES, "saljax") if name else None


def get_augmentation(name: str) -> AugmentFunction | None:
    """Returns the augmentation that is registered as `name`, or None for "".

    Raises:
        UsageError: If `name` is not registered.
    """
    return get_registered_entry("augmentation", name, _AUGMENTATIONS, "saljax") if name else None


def compute_losses(
    loss: LossFunction, logits: Float[Array, "batch h w"], masks: Float[Array, "batch h w"]
) -> Float[Array, " batch"]:
    """Returns the mean of `loss` for each pair of `logits` and `masks` in a batch."""
    return jax.vmap(lambda *pair: jnp.mean(loss(*pair)))(logits, masks)


def apply_augmentation(
    augment: AugmentFunction, key: PRNGKeyArray, example: Float[Array, "size size channels"]
) -> Float[Array, "size size channels"]:
    """Applies a custom augmentation to one example.

    Args:
        augment: See `register_augmentation`.
        key: The random key.
        example: Float32 in [0, 1]: RGB, the mask and, optionally, a prior.

    Returns:
        A float32 example of the same shape.
    """
    outputs = [augment(key, example[..., :3], example[..., i]) for i in range(3, example.shape[-1])]
    channels = [outputs[0][0], *(mask for _, mask in outputs)]
    return jnp.dstack([array.astype(jnp.float32) for array in channels])


def hash_components(options: TaskOptions, image_size: int, map_size: int) -> dict[str, str]:
    """Checks a custom loss and augmentation by tracing them, and returns their digests.

    Args:
        options: The functions.
        image_size: The height and width of the augmentation's arguments.
        map_size: The height and width of the loss's arguments.

    Returns:
        The digests under "loss" and "augmentation", for those that `options` has.

    Raises:
        UsageError: If a function raises, or returns another shape or dtype than its contract's.
    """
    digests = {}
    if options.loss is not None:
        digests["loss"] = _hash_loss(options.loss, map_size)
    if options.augment is not None:
        digests["augmentation"] = _hash_augmentation(options.augment, image_size)
    return digests


def _hash_loss(loss: LossFunction, size: int) -> str:
    mask = jax.ShapeDtypeStruct((size, size), jnp.float32)
    contract = (
        f"The loss {get_function_name(loss)} must be a JAX function of one image's logits and "
        f"mask, both [{size}, {size}], that returns a float scalar [] or a float array to average"
    )
    with report_errors(contract):
        output = jax.eval_shape(lambda *args: loss(*args), mask, mask)
    if not (_has_float_dtype(output) and output.size):
        raise UsageError(f"{contract}; it returned {format_shapes(output)}.")
    return hash_traced_function(loss, mask, mask)


def _hash_augmentation(augment: AugmentFunction, size: int) -> str:
    shapes = [(size, size, 3), (size, size)]
    arguments = [jax.random.key(0), *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)]
    contract = (
        f"The augmentation {get_function_name(augment)} must be a JAX function of a random key, "
        f"an image {list(shapes[0])} and a mask {list(shapes[1])} that returns a float image and "
        "a mask of those shapes"
    )
    with report_errors(contract):
        outputs = jax.eval_shape(lambda *args: augment(*args), *arguments)
    arrays = outputs if isinstance(outputs, tuple | list) else ()
    if [getattr(x, "shape", None) for x in arrays] != shapes or not _has_float_dtype(arrays[0]):
        raise UsageError(f"{contract}; it returned {format_shapes(outputs)}.")
    return hash_traced_function(augment, *arguments)


def _has_float_dtype(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
