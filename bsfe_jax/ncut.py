"""The normalized cut (Shi and Malik, 2000) of a superpixel graph, computed on the host."""

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float

from saljax_common.errors import UsageError
from saljax_common.runtime import blas

COLOR_SIGMA = 15.0
"""The σ of the Gaussian affinity, in Lab units."""
MIN_NEIGHBOR_AFFINITY = 0.02
"""Without this lower bound, a cut around one outlier superpixel would have no cost."""
_EPSILON = 1e-7  # Added to every weight, since an earlier cut may leave a disconnected subgraph.


def affinities(
    colours: Float[np.ndarray, "nodes 3"], touches: Bool[np.ndarray, "nodes nodes"]
) -> Float[np.ndarray, "nodes nodes"]:
    """Computes edge weights as a Gaussian of the color distance between adjacent nodes.

    Args:
        colours: The Lab color of each node, floats [nodes, 3].
        touches: The symmetric adjacency matrix, bool [nodes, nodes].

    Returns:
        float64 [nodes, nodes]: in [0.02, 1] for adjacent nodes, and 0 for other pairs.
    """
    rows, columns = np.nonzero(touches)
    squared_distances = np.sum((colours[rows] - colours[columns]) ** 2, axis=1)
    similarities = np.exp(-squared_distances / (2 * COLOR_SIGMA**2))
    weights = np.zeros(touches.shape)
    weights[rows, columns] = np.maximum(similarities, MIN_NEIGHBOR_AFFINITY)
    return weights


def normalized_cut(weights: Float[np.ndarray, "nodes nodes"]) -> Bool[np.ndarray, " nodes"]:
    """Splits a graph in two at the threshold of the Fiedler vector with the lowest Ncut cost.

    Args:
        weights: Symmetric, non-negative edge weights [nodes, nodes].

    Returns:
        bool [nodes], True for the nodes in the same partition as node 0.

    Raises:
        UsageError: If `weights` is not square, or has fewer than 2 nodes.

    >>> import bsfe_jax, numpy as np
    >>> bsfe_jax.normalized_cut(np.eye(4, k=1) + np.eye(4, k=-1)).tolist()
    [True, True, False, False]
    """
    weights = np.asarray(weights, np.float64) + _EPSILON
    if weights.ndim != 2 or not 2 <= len(weights) == weights.shape[1]:
        raise UsageError(f"weights must have shape [N, N] with N >= 2, got {list(weights.shape)}.")
    degrees = weights.sum(axis=1)
    scale = degrees**-0.5
    laplacian = np.eye(len(weights)) - scale[:, None] * weights * scale
    with blas.limit_to_one_thread():
        fiedler_vector = scale * scipy.linalg.eigh(laplacian, subset_by_index=(1, 1))[1].ravel()
    order = np.argsort(fiedler_vector, kind="stable")

    # Index i describes the cut between the first i + 1 sorted nodes and the others.
    weights = weights[np.ix_(order, order)]
    volumes = np.cumsum(degrees[order])[:-1]
    internal_weights = np.cumsum(2 * np.tril(weights, -1).sum(axis=1) + weights.diagonal())[:-1]
    costs = (volumes - internal_weights) * (1 / volumes + 1 / (degrees.sum() - volumes))
    partition = np.zeros(len(order), bool)
    partition[order[: np.argmin(costs) + 1]] = True
    return partition == partition[0]
