"""Removal of a ViT's pruned attention heads and hidden units, for faster inference.

A pruned model is stored at full size, with zeros in the kernel rows that read those units, so that
fine-tuning can reactivate them.
"""

from typing import Any

import jax
import numpy as np

from deepshallow_jax.config import HEAD_WIDTH

PRUNABLE_LAYERS = {"out": ("qkv", HEAD_WIDTH), "fc2": ("fc1", 1)}
"""For each output layer of a block: its input layer, and the number of channels in one unit."""


def remove_pruned_units(params: dict[str, Any]) -> dict[str, Any]:
    """Compacts the blocks of a ViT backbone. A layer with no active unit keeps its size.

    Args:
        params: The params of a `DeepShallow`, which are not modified.

    Returns:
        Params that compute the same maps, without the pruned units.
    """
    params = jax.tree.map(lambda array: array, params)  # Copies the dicts, but not the arrays.
    for block in (block for name, block in params["backbone"].items() if "block" in name):
        for output_layer, (input_layer, _) in PRUNABLE_LAYERS.items():
            rows, columns = find_active_units(block, output_layer)
            if 0 < len(rows) < len(block[output_layer]["kernel"]):
                block[output_layer]["kernel"] = np.asarray(block[output_layer]["kernel"])[rows]
                block[input_layer] = {
                    name: np.asarray(array).take(columns, -1)
                    for name, array in block[input_layer].items()
                }
    return params


def find_active_units(block: dict[str, Any], output_layer: str) -> tuple[np.ndarray, np.ndarray]:
    """Finds the units of a ViT block that have a nonzero entry in an output layer's kernel.

    Args:
        block: The params of one block.
        output_layer: A key of `PRUNABLE_LAYERS`.

    Returns:
        The indices of those units' rows in the output layer's kernel, and of their columns in the
        input layer's kernel.
    """
    input_layer, unit_width = PRUNABLE_LAYERS[output_layer]
    is_nonzero = np.asarray(block[output_layer]["kernel"]) != 0  # `any` is slow on floats.
    is_active_row = is_nonzero.reshape(len(is_nonzero) // unit_width, -1).any(1).repeat(unit_width)
    # For "qkv", the mask repeats for the query, the key and the value.
    is_active_column = np.resize(is_active_row, len(block[input_layer]["bias"]))
    return np.flatnonzero(is_active_row), np.flatnonzero(is_active_column)
