"""Bipartite token merging (Bolya et al., ICLR 2023), in one step and without a sort or a gather.

Every operation has a static shape and concerns one image, so the ONNX export supports it and an
image's features do not depend on its batch.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from saljax_common.nn import matmul

_EXCLUDED_DISTANCE = np.float32(1e30)


class MergedTokens(NamedTuple):
    """The result of `merge_tokens`.

    Attributes:
        original: The tokens before merging.
        assignment: One-hot rows that give each original token's merged token.
        counts: The number of original tokens in each merged token.
        tokens: The mean of those original tokens.
    """

    original: Float[Array, "batch n width"]
    assignment: Float[Array, "batch n m"]
    counts: Float[Array, "batch m"]
    tokens: Float[Array, "batch m width"]


def merge_tokens(
    tokens: Float[Array, "batch n width"],
    features: Float[Array, "batch n channels"],
    removed_count: int,
    dtype: Any,
) -> MergedTokens:
    """Merges the odd-indexed tokens that are closest to an even-indexed token into that token.

    Args:
        tokens: Floats [batch, n, width]. The first is the class token, which is never merged.
        features: The vectors whose Euclidean distances select the tokens.
        removed_count: The number of odd-indexed tokens to merge, at most n // 2.
        dtype: The compute dtype.

    Returns:
        n − `removed_count` tokens for each image, and what `unmerge_tokens` needs.
    """
    assignment = _assign_tokens(jax.lax.stop_gradient(features.astype(jnp.float32)), removed_count)
    counts = assignment.sum(axis=1)
    sums = matmul.einsum("bnm,bnc->bmc", assignment, tokens, dtype).astype(tokens.dtype)
    return MergedTokens(tokens, assignment, counts, sums / counts[..., None])


def unmerge_tokens(
    merged: MergedTokens, updated_tokens: Float[Array, "batch m width"], dtype: Any
) -> Float[Array, "batch n width"]:
    """Adds the update of each merged token to its original tokens, which thus remain distinct.

    Args:
        merged: The result of `merge_tokens`.
        updated_tokens: `merged.tokens` after any number of blocks.
        dtype: The compute dtype.

    Returns:
        Floats of the shape of `merged.original`.
    """
    updates = matmul.einsum(
        "bnm,bmc->bnc", merged.assignment, updated_tokens - merged.tokens, dtype
    )
    return merged.original + updates.astype(merged.original.dtype)


def _assign_tokens(
    features: Float[Array, "batch n channels"], removed_count: int
) -> Float[Array, "batch n m"]:
    token_count = features.shape[1]
    indices = np.arange(token_count, dtype=np.float32)
    is_source = (indices % 2 == 1)[None]
    targets = features[:, 2::2]
    products = jnp.einsum("bnc,btc->bnt", features, targets)
    partial_distances = jnp.sum(targets**2, axis=-1)[:, None] - 2 * products
    nearest_target = partial_distances.argmin(axis=-1).astype(jnp.float32) + 1
    distances = partial_distances.min(axis=-1) + jnp.sum(features**2, axis=-1)
    distances = jnp.where(is_source, distances, _EXCLUDED_DISTANCE)

    own, other = distances[:, :, None], distances[:, None, :]
    is_earlier = np.tri(token_count, k=-1, dtype=np.float32)[None]  # Breaks ties by index.
    ranks = jnp.where(other < own, 1, jnp.where(other > own, 0, is_earlier)).sum(axis=-1)
    # The even-indexed tokens come first, followed by the remaining sources in order of rank.
    remaining_index = ranks - removed_count + (token_count + 1) // 2
    source_index = jnp.where(ranks < removed_count, nearest_target, remaining_index)
    merged_index = jnp.where(is_source, source_index, indices[None] // 2)
    merged_indices = indices[None, None, : token_count - removed_count]
    return (merged_index[..., None] == merged_indices).astype(jnp.float32)
