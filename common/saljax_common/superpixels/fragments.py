"""SLIC's connectivity step: from k-means clusters to connected superpixels.

The kernels operate on runs. A run is a maximal sequence of pixels in one row and one cluster. A
fragment is a 4-connected component of a cluster. Both are merged with union-find.
"""

import numpy as np
from jaxtyping import Float, Int

from saljax_common.runtime.kernels import compile_kernel

_AREA = 3  # The columns of a fragment's sums are L, a, b and the pixel count.


def connect(
    clusters: Int[np.ndarray, "h w"], planes: Float[np.ndarray, "3 h w"], max_merged_area: float
) -> Int[np.ndarray, "h w"]:
    """Labels the fragments of the clusters, and merges the small ones into their neighbors.

    Args:
        clusters: Each pixel's cluster index, int32 [H, W].
        planes: The Lab planes, float32 [3, H, W].
        max_merged_area: A fragment of at most this many pixels is merged into the neighbor with the
            nearest mean color.

    Returns:
        4-connected labels, int32 [H, W], numbered from 0 in raster order.
    """
    flat_clusters, width = clusters.reshape(-1), clusters.shape[1]
    is_run_start = np.ones(flat_clusters.size + 1, bool)
    np.not_equal(flat_clusters[1:], flat_clusters[:-1], out=is_run_start[1:-1])
    is_run_start[::width] = True
    run_starts = np.flatnonzero(is_run_start)
    run_count = len(run_starts) - 1

    fragment_by_run = np.arange(run_count)
    # There are at most one horizontal and two vertical edges per run.
    edges = np.empty((3 * run_count, 2), np.intp)
    run_clusters = flat_clusters[run_starts[:-1]]
    edge_count = _link_runs(run_starts, run_clusters, width, fragment_by_run, edges)
    fragment_count = _label_sets(fragment_by_run)
    sums = np.zeros((fragment_count, 4))
    _sum_runs(run_starts, fragment_by_run, planes.reshape(3, -1), sums)

    label_by_fragment = np.arange(fragment_count)
    fragment_edges = fragment_by_run[edges[:edge_count]]
    buffers = np.empty_like(label_by_fragment), np.empty(fragment_count)
    _merge_fragments(fragment_edges, sums, float(max_merged_area), label_by_fragment, *buffers)
    _label_sets(label_by_fragment)
    labels = np.empty(clusters.shape, np.int32)
    _fill_runs(run_starts, label_by_fragment[fragment_by_run], labels.reshape(-1))
    return labels


@compile_kernel
def _find_root(parents: np.ndarray, node: int | np.intp) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return int(node)


@compile_kernel
def _label_sets(parents: np.ndarray) -> int:
    """Overwrites `parents` with consecutive set labels, and returns the number of sets.

    Requires `parents[node] <= node` for every node.
    """
    set_count = 0
    for node in range(len(parents)):
        if parents[node] == node:
            parents[node] = set_count
            set_count += 1
        else:
            parents[node] = parents[parents[node]]
    return set_count


@compile_kernel
def _link_runs(
    run_starts: np.ndarray,
    run_clusters: np.ndarray,
    width: int,
    parents: np.ndarray,
    edges: np.ndarray,
) -> int:
    """Unites the adjacent runs of each cluster in `parents`.

    Writes all other pairs of adjacent runs to `edges`, and returns their count.
    """
    edge_count = 0
    run_above = np.intp(0)  # With a literal 0, Numba would compile `_find_root` a second time.
    row_end = 0
    for run in range(len(run_clusters)):
        if run_starts[run] == row_end:
            row_end += width
        else:
            edges[edge_count, 0], edges[edge_count, 1] = run - 1, run
            edge_count += 1
        while row_end > width:
            if run_clusters[run_above] == run_clusters[run]:
                root_above, root = _find_root(parents, run_above), _find_root(parents, run)
                parents[max(root_above, root)] = min(root_above, root)
            else:
                edges[edge_count, 0], edges[edge_count, 1] = run_above, run
                edge_count += 1
            # The end column of `run_above` minus the end column of `run`.
            end_offset = run_starts[run_above + 1] + width - run_starts[run + 1]
            run_above += end_offset <= 0
            if end_offset >= 0:
                break
    return edge_count


@compile_kernel
def _sum_runs(
    run_starts: np.ndarray, fragment_by_run: np.ndarray, planes: np.ndarray, sums: np.ndarray
) -> None:
    """Accumulates each fragment's L, a, b and area in `sums`."""
    for run in range(len(fragment_by_run)):
        lightness = a = b = np.float32(0)
        for i in range(np.uint64(run_starts[run]), np.uint64(run_starts[run + 1])):
            lightness += planes[0, i]
            a += planes[1, i]
            b += planes[2, i]
        fragment = fragment_by_run[run]
        sums[fragment, 0] += lightness
        sums[fragment, 1] += a
        sums[fragment, 2] += b
        sums[fragment, _AREA] += run_starts[run + 1] - run_starts[run]


@compile_kernel
def _merge_fragments(
    edges: np.ndarray,
    sums: np.ndarray,
    max_merged_area: float,
    parents: np.ndarray,
    nearest_neighbors: np.ndarray,
    min_distances: np.ndarray,
) -> None:
    """Unites each small fragment with the neighbor of nearest mean color, in Borůvka iterations.

    The result is in `parents`. `nearest_neighbors` and `min_distances` are buffers [fragments].
    """
    fragment_count, edge_count = len(parents), len(edges)
    while edge_count:
        for fragment in range(fragment_count):
            nearest_neighbors[fragment] = -1
        active_count = 0
        for edge in range(edge_count):
            u, v = _find_root(parents, edges[edge, 0]), _find_root(parents, edges[edge, 1])
            if u == v or (sums[u, _AREA] > max_merged_area and sums[v, _AREA] > max_merged_area):
                continue
            edges[active_count, 0], edges[active_count, 1] = u, v
            active_count += 1
            distance = 0.0
            for channel in range(3):
                difference = sums[u, channel] / sums[u, _AREA] - sums[v, channel] / sums[v, _AREA]
                distance += difference * difference
            if nearest_neighbors[u] < 0 or distance < min_distances[u]:
                nearest_neighbors[u], min_distances[u] = v, distance
            if nearest_neighbors[v] < 0 or distance < min_distances[v]:
                nearest_neighbors[v], min_distances[v] = u, distance
        edge_count = active_count
        for fragment in range(fragment_count):
            if nearest_neighbors[fragment] < 0:
                continue
            u, v = _find_root(parents, fragment), _find_root(parents, nearest_neighbors[fragment])
            if u == v or sums[u, _AREA] > max_merged_area:
                continue
            root, child = min(u, v), max(u, v)
            parents[child] = root
            for column in range(4):
                sums[root, column] += sums[child, column]


@compile_kernel
def _fill_runs(run_starts: np.ndarray, run_labels: np.ndarray, labels: np.ndarray) -> None:
    for run in range(len(run_labels)):
        label = run_labels[run]
        for i in range(np.uint64(run_starts[run]), np.uint64(run_starts[run + 1])):
            labels[i] = label
