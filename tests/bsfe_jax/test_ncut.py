import itertools

import numpy as np

from bsfe_jax import ncut


def compute_ncut_cost(weights, partition):
    cut_weight = weights[partition][:, ~partition].sum()
    return cut_weight / weights[partition].sum() + cut_weight / weights[~partition].sum()


def make_grid_graph(row_count, column_count):
    positions = np.array(list(np.ndindex(row_count, column_count)))
    return np.abs(positions[:, None] - positions).sum(axis=-1) == 1


def test_cut_cost_is_near_exhaustive_minimum_on_small_graphs():
    rng, ratios = np.random.default_rng(0), []
    assignments = itertools.product((False, True), repeat=8)
    partitions = [np.array((False, *bits)) for bits in assignments][1:]
    for _ in range(40):
        weights = ncut.affinities(rng.normal(0, 12, (9, 3)), make_grid_graph(3, 3))
        min_cost = min(compute_ncut_cost(weights, partition) for partition in partitions)
        ratios.append(compute_ncut_cost(weights, ncut.normalized_cut(weights)) / min_cost)
    assert np.median(ratios) < 1.001
    assert np.mean(ratios) < 1.05 and max(ratios) < 1.5


def test_cut_follows_color_boundary():
    is_left = np.arange(40) % 8 < 3
    colors = np.where(is_left[:, None], 20.0, 70.0) * np.ones(3)
    weights = ncut.affinities(colors, make_grid_graph(5, 8))
    assert (ncut.normalized_cut(weights) == is_left).all()


def test_cut_separates_connected_components():
    weights = np.kron(np.eye(2), make_grid_graph(2, 2))
    assert ncut.normalized_cut(weights).tolist() == [True] * 4 + [False] * 4
    assert ncut.normalized_cut(np.zeros((2, 2))).tolist() == [True, False]
