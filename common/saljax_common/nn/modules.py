"""Application of any Flax Linen module, including dropout and batch statistics, from one pytree."""

import inspect
from collections.abc import Mapping
from typing import Any

import flax
import flax.linen as nn
import jax

from saljax_common.errors import UsageError
from saljax_common.nn import int8_layers

COLLECTIONS = "collections"
"""The key in a network's params that holds its other collections, such as "batch_stats"."""

_TRAINING_MODE_VALUES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def variables_to_params(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Converts Flax variables to the pytree that a model stores.

    Args:
        variables: The result of a Linen module's `init`.

    Returns:
        The "params" collection, with any other collections under the key `COLLECTIONS`.
    """
    collections = dict(flax.core.unfreeze(variables))  # type: ignore[arg-type]
    params = collections.pop("params", {})
    return params | ({COLLECTIONS: collections} if collections else {})


def get_mode_arguments(module: Any, training: bool) -> dict[str, Any]:
    """Returns the keyword arguments that select a module's training or inference mode.

    Args:
        module: A Flax module.
        training: Whether to select training mode.

    Returns:
        A bool for each conventional parameter of `module.__call__`, such as `train`.
    """
    names = inspect.signature(module.__call__).parameters
    return {
        name: training == value for name, value in _TRAINING_MODE_VALUES.items() if name in names
    }


def apply_module(
    module: nn.Module, params: Mapping[str, Any], key: jax.Array | None, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Applies a Linen module.

    Args:
        module: The module.
        params: Its variables, as `variables_to_params` returns them. At inference, they may be the
            result of `quantization.quantize_layers`.
        key: The PRNG key in training, which also makes the collections mutable. None at inference.
        *args: The module's positional arguments.
        **kwargs: The module's keyword arguments.

    Returns:
        The module's output, and its updated collections, which are empty at inference.

    Raises:
        UsageError: If the module needs a PRNG key or modifies a collection at inference.
    """
    params = dict(params)
    collections = jax.lax.stop_gradient(params.pop(COLLECTIONS, {}))
    try:
        with nn.intercept_methods(int8_layers.intercept_layer):
            return module.apply(
                {"params": params, **collections},
                *args,
                **kwargs,
                rngs=None if key is None else {"params": key},  # The fallback for every RNG stream.
                mutable=[] if key is None else list(collections),
            )
    except (flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError) as error:
        raise UsageError(
            "The network applies dropout or updates batch statistics when it should predict. Give "
            "its __call__ an argument `train`, and pass use_running_average=not train to BatchNorm "
            "and deterministic=not train to Dropout."
        ) from error
