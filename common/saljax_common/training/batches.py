"""Loading of prepared examples as batches that are sharded over all devices of all hosts."""

import itertools
import math
from collections.abc import Generator

import jax
import numpy as np
from jaxtyping import Array

from saljax_common.inference.devices import make_shardings, round_up
from saljax_common.runtime.parallel import map_on_threads
from saljax_common.training.config import TrainingConfig
from saljax_common.training.data import ExampleStore, get_batch_indices

LOADER_THREAD_COUNT = 8
MAX_PREFETCH_BATCH_COUNT = 12
MAX_PREFETCH_BYTES = 2**30


def get_batch_layout(config: TrainingConfig) -> tuple[int, int]:
    """Returns the number and the size of the micro-batches that hold `config.batch_size` examples.

    Each micro-batch divides evenly among the devices, so their total may include padding.
    """
    count = min(config.micro_batches, config.batch_size)
    return count, round_up(config.batch_size, count * jax.device_count()) // count


class BatchLoader:
    """Prefetches batches to the devices on threads, which release the GIL while they read.

    A batch is a list of equally sized micro-batches, each sharded over the devices along its first
    axis. The batch is padded to fill them, and padding examples have zero weight.
    """

    def __init__(
        self,
        config: TrainingConfig,
        store: ExampleStore,
        training_count: int,
        validation_count: int,
    ) -> None:
        """Computes the sharding and the batch layout.

        Args:
            config: Provides the batch size and the seed.
            store: The training examples, followed by the validation examples.
            training_count: The number of training examples in `store`.
            validation_count: The number of validation examples in `store`.
        """
        self._config, self._store, self._training_count = config, store, training_count
        self._validation_indices = range(training_count, training_count + validation_count)
        _, self._sharding = make_shardings(jax.devices())
        self._layout = get_batch_layout(config)
        batch_bytes = math.prod((*self._layout, *store.shape)) // jax.process_count()
        self._prefetch = min(max(MAX_PREFETCH_BYTES // batch_bytes, 2), MAX_PREFETCH_BATCH_COUNT)

    def load_training_batches(self, steps: range) -> Generator[list[Array], None, None]:
        """Yields the batch of each step in `steps`."""

        def load_batch(step: int) -> list[Array]:
            indices = get_batch_indices(self._config, step, self._training_count)
            return [self._load_sharded_examples(row) for row in np.resize(indices, self._layout)]

        return map_on_threads(load_batch, steps, LOADER_THREAD_COUNT, self._prefetch)

    def load_validation_batches(self) -> Generator[tuple[int, Array], None, None]:
        """Yields each validation micro-batch after its number of examples, without the padding."""
        _, size = self._layout

        def load_batch(indices: tuple[int, ...]) -> tuple[int, Array]:
            return len(indices), self._load_sharded_examples(np.resize(indices, size))

        index_batches = itertools.batched(self._validation_indices, size)
        return map_on_threads(load_batch, index_batches, LOADER_THREAD_COUNT, self._prefetch)

    def _load_sharded_examples(self, indices: np.ndarray) -> Array:
        """Returns a global array of examples, of which each host reads only its own shards."""
        return jax.make_array_from_callback(
            (len(indices), *self._store.shape),
            self._sharding,
            lambda slices: self._store.read_examples(indices[slices[0] if slices else ...]),
        )
