import functools

import numpy as np
import pytest
from hypothesis import given, strategies as st

from saljax_common.datasets import open_dataset
from saljax_common.errors import UsageError
from saljax_common.training.config import TrainingConfig
from saljax_common.training.data import ExampleStore, get_batch_indices
from saljax_common.training.examples import DatasetSplit, stack_channels
from saljax_common.training.splits import DatasetUnion


@given(st.integers(1, 30), st.integers(1, 40))
def test_each_epoch_contains_each_example_once(example_count, batch_size):
    config = TrainingConfig(batch_size=batch_size)
    indices = np.concatenate(
        [get_batch_indices(config, step, example_count) for step in range(example_count)]
    )
    assert (np.sort(indices.reshape(batch_size, example_count)) == np.arange(example_count)).all()


def write_store(directory, disc_dataset, size=8, **options):
    dataset, config = DatasetUnion([open_dataset(disc_dataset)]), TrainingConfig()
    splits = [DatasetSplit(config, dataset, indices, 0) for indices in (range(9), range(9, 12))]
    prepare_example = functools.partial(stack_channels, size, None)
    store = ExampleStore(directory, splits, prepare_example, (size, size, 4))
    store.write_examples(**options)
    return store


def test_worker_processes_write_the_examples(disc_dataset, tmp_path, monkeypatch):
    expected = write_store(tmp_path / "threads", disc_dataset).read_examples(np.arange(12))
    monkeypatch.setattr("saljax_common.runtime.workers.choose_process_count", lambda count: 1)
    monkeypatch.setattr("saljax_common.runtime.files.write_bytes", None)  # In this process only.
    store = write_store(tmp_path / "processes", disc_dataset, allows_processes=True)
    np.testing.assert_array_equal(store.read_examples(np.arange(12)), expected)


def test_large_examples_are_divided_among_more_files(disc_dataset, tmp_path, monkeypatch):
    expected = write_store(tmp_path / "one", disc_dataset).read_examples(np.arange(12))
    monkeypatch.setattr("saljax_common.training.data.MAX_FILE_BYTES", 5 * 8 * 8 * 4)
    store = write_store(tmp_path / "three", disc_dataset)
    assert len(list(store.directory.iterdir())) == 3
    np.testing.assert_array_equal(store.read_examples(np.arange(12)), expected)


def test_examples_that_exceed_the_free_disk_space_are_rejected(disc_dataset, tmp_path):
    with pytest.raises(UsageError, match="GB is free"):
        write_store(tmp_path, disc_dataset, size=10**8)
