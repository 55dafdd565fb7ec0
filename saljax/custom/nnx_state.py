"""Conversion between an NNX network's state and a params tree. Only NNX users import it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray

from saljax_common.nn.modules import COLLECTIONS

Params = dict[str, Any]


def get_params(network: Any) -> Params:
    """Returns the NNX `network`'s params, with its other variables under `COLLECTIONS`."""
    variables = _get_variables(network)
    return unflatten_dict({path: variable.get_value() for path, variable in variables.items()})


def clone_with_params(network: Any, params: Params, key: PRNGKeyArray | None) -> Any:
    """Returns a copy of an NNX network with other params.

    Args:
        network: The network to copy, which is not modified.
        params: A tree with the structure of `get_params(network)`.
        key: Seeds the copy's random streams and selects training mode. None is evaluation mode.
    """
    network, flat_params = nnx.clone(network), flatten_dict(params)
    if key is None:
        network.eval()
    else:
        network.train()
    for path, variable in _get_variables(network).items():
        value = jnp.asarray(flat_params[path], variable.dtype)
        variable.set_value(jax.lax.stop_gradient(value) if path[0] == COLLECTIONS else value)
    if key is not None:
        for index, (_, variable) in enumerate(nnx.to_flat_state(nnx.state(network, nnx.RngKey))):
            variable.set_value(jax.random.split(jax.random.fold_in(key, index), variable.shape))
    return network


def _get_variables(network: nnx.Module) -> dict[tuple[str, ...], nnx.Variable]:
    """Returns the variables of `network`, except its RNG state, by path in the params tree."""
    return {
        (*([] if isinstance(variable, nnx.Param) else [COLLECTIONS]), *map(str, path)): variable
        for path, variable in nnx.to_flat_state(nnx.state(network, nnx.Variable))
        if not isinstance(variable, nnx.RngState) and variable.get_value() is not None
    }
