"""Stacking of a ViT's blocks, which `Dinov2` then runs in a loop.

XLA compiles and loads a loop's body once, so a process starts sooner. Each iteration copies its
block's params, which is cheap only in int8.
"""

import itertools
from typing import Any

import jax
import numpy as np


def stack_blocks(params: dict[str, Any]) -> dict[str, Any]:
    """Stacks consecutive blocks of equal shapes, separately in each half of a ViT backbone.

    Args:
        params: The params of a `DeepShallow`, which are not modified.

    Returns:
        Params in which each such group has the name of its first block, and a leading axis.
    """
    backbone = dict(params["backbone"])
    depth = sum(name.startswith("block") for name in backbone)
    blocks = [backbone.pop(f"block{index}") for index in range(depth)]

    def get_group_key(index: int) -> Any:
        return index < depth // 2, jax.tree.map(np.shape, blocks[index])  # Merging is at the half.

    for _, group in itertools.groupby(range(depth), get_group_key):
        indices = list(group)
        members = [blocks[index] for index in indices]
        stacked = jax.tree.map(_stack_arrays, *members) if len(members) > 1 else members[0]
        backbone[f"block{indices[0]}"] = stacked
    return params | {"backbone": backbone}


def _stack_arrays(*arrays: Any) -> np.ndarray:
    return np.stack(arrays)
