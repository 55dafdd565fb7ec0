"""Propagates seeds over the affinities of neighboring tokens, as a random walker (Grady, 2006)."""

import functools

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.sparse import linalg

from saljax.corrections.views import CELLS_PER_TOKEN, View
from saljax_common import imaging

TEMPERATURE = 0.12
SPATIAL_SIGMA, MAX_DISTANCE = 1.2, 3
"""Of the spatial kernel, in tokens."""
SEED_WEIGHT = 10.0
"""The weight of a token that a seed covers fully, relative to the mean degree."""
GROWTH_DECAY = 0.004
OFFSET_PENALTY, SIZE_PENALTY = 0.7, 0.03
MAX_GROWTH = 30
"""A region that is cut from another is penalized above this multiple of its stroke's area."""
_MIN_COVERAGE = 0.02

Cells = Bool[np.ndarray, "n n"] | Float[np.ndarray, "n n"]
Tokens = Float[np.ndarray, " tokens"]


class TokenGraph:
    """Connects the tokens of a view that overlap a mask.

    Attributes:
        indices: The row-major positions of the nodes among the view's tokens.
        coverage: The fraction of each node that the mask covers.
        weights: The symmetric edge weights [nodes, nodes], scaled to a mean degree of about 1.
        lengths: The weights that the edges would have if all tokens were equally similar.
        degrees: The row sums of `weights`.
    """

    def __init__(self, view: View, mask: Bool[np.ndarray, "n n"]) -> None:
        """Builds the graph of the cells `mask` of `view`."""
        self._grid_size = len(mask) // CELLS_PER_TOKEN
        coverage = _pool_cells(mask)
        self.indices = np.flatnonzero(coverage > _MIN_COVERAGE)
        self.coverage = coverage[self.indices]
        pairs = np.ix_(self.indices, self.indices)
        kernel = _compute_spatial_kernel(self._grid_size)[pairs]
        weights = kernel * np.exp((view.similarity[pairs] - 1) / TEMPERATURE)
        # Degree normalization makes boundaries comparable between smooth and textured regions.
        scales = np.sqrt(self.coverage / (weights.sum(1) + 1e-9))
        self.weights = weights * np.outer(scales, scales)
        scales = np.sqrt(self.coverage / (kernel.sum(1) + 1e-9))
        self.lengths = kernel * np.outer(scales, scales)
        self.degrees = self.weights.sum(1)

    def pool(self, cells: Cells) -> Tokens:
        """Returns each node's mean of `cells`."""
        return _pool_cells(cells)[self.indices]

    def to_grid(self, values: np.ndarray) -> np.ndarray:
        """Returns the nodes' `values` as a [g, g] array that is 0 at all other tokens."""
        grid = np.zeros(self._grid_size**2, values.dtype)
        grid[self.indices] = values
        return grid.reshape(self._grid_size, -1)

    def upsample(self, values: Tokens) -> Float[np.ndarray, "n n"]:
        """Interpolates the nodes' `values` at the cells. Cells far from every node get 0."""
        shape = 2 * (self._grid_size * CELLS_PER_TOKEN,)
        total, weight = (
            imaging.resize_image(self.to_grid(array.astype(np.float32)), shape)
            for array in (values * self.coverage, self.coverage)
        )
        return total / (weight + 1e-6)

    def solve(self, absorption: Tokens, sources: np.ndarray) -> np.ndarray:
        """Solves (Laplacian + diag(`absorption`)) x = `sources`, which is [nodes] or [nodes, k]."""
        matrix = np.diag(self.degrees + absorption + 1e-6) - self.weights
        return linalg.splu(sparse.csc_array(matrix)).solve(sources)

    def propagate(self, keep: Tokens, erase: Tokens) -> Tokens:
        """Returns scores in [-1, 1], which are positive where the seed weights `keep` dominate."""
        return self.solve(keep + erase, keep - erase)

    def measure_cut(self, first: np.ndarray, second: np.ndarray) -> float:
        """Returns the affinity across the boundary of two node masks: about 1 inside an object."""
        pairs = np.ix_(first, second)
        return float(self.weights[pairs].sum() / (self.lengths[pairs].sum() + 1e-9))

    def grow_regions(
        self, seeds: Float[np.ndarray, "k tokens"], barrier: Tokens, max_fraction: float
    ) -> list[Bool[np.ndarray, " tokens"]]:
        """Finds the object or part under each of several strokes, with a sweep cut.

        Args:
            seeds: Each stroke's coverage of the nodes.
            barrier: The coverage of the strokes of the opposite kind.
            max_fraction: The maximum area of a region, as a fraction of the graph's.

        Returns:
            Each stroke's region, as a mask of the nodes.
        """
        potentials = self.solve(GROWTH_DECAY * self.degrees + SEED_WEIGHT * barrier, seeds.T).T
        return [
            self._sweep(np.argsort(-potential, kind="stable"), seed, barrier, max_fraction)
            for potential, seed in zip(potentials, seeds, strict=True)
        ]

    def _sweep(
        self, order: np.ndarray, seed: Tokens, barrier: Tokens, max_fraction: float
    ) -> Bool[np.ndarray, " tokens"]:
        """Returns the prefix of `order` that has a weak boundary and is centered on `seed`."""
        pairs, coverage = np.ix_(order, order), self.coverage[order]
        cut = np.cumsum(self.degrees[order] - 2 * np.tril(self.weights[pairs]).sum(1))
        area = np.cumsum(coverage)
        positions = np.stack(np.divmod(self.indices, self._grid_size), 1)
        centers = np.cumsum(coverage[:, None] * positions[order], 0) / area[:, None]
        offsets = np.sum((centers - np.average(positions, 0, seed)) ** 2, 1)
        # The perimeter of a disc of that area, in units of `cut` inside an object.
        perimeter = SPATIAL_SIGMA * np.sqrt(2 * area)
        costs = (
            cut / perimeter
            + OFFSET_PENALTY * offsets / (area / np.pi + 1)
            + SIZE_PENALTY * np.log(area)
            + 0.2 * (cut > 0.05) * np.log(np.maximum(area / (MAX_GROWTH * seed.sum()), 1))
            + 2 * (1 - np.cumsum(seed[order]) / seed.sum())
            + 2 * np.cumsum(barrier[order]) / (barrier.sum() + 1e-9)
        )
        costs[1:][area[1:] > max_fraction * area[-1]] = np.inf
        return np.argsort(order) <= costs.argmin()


def _pool_cells(cells: Cells) -> Tokens:
    size = len(cells) // CELLS_PER_TOKEN
    return cells.reshape(size, CELLS_PER_TOKEN, size, CELLS_PER_TOKEN).mean((1, 3)).ravel()


@functools.cache
def _compute_spatial_kernel(grid_size: int) -> Float[np.ndarray, "tokens tokens"]:
    rows, columns = np.divmod(np.arange(grid_size**2), grid_size)
    distances = np.hypot(rows[:, None] - rows, columns[:, None] - columns)
    is_neighbor = (distances > 0) & (distances <= MAX_DISTANCE)
    return is_neighbor * np.exp(-0.5 * (distances / SPATIAL_SIGMA) ** 2)
