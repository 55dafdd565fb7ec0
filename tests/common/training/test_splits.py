import shutil

import numpy as np
import pytest
from hypothesis import given, strategies as st

from saljax import registry
from saljax_common.datasets import open_dataset
from saljax_common.errors import UsageError
from saljax_common.serialization import StoredModel, read_description
from saljax_common.training import splits
from saljax_common.training.config import TrainingConfig
from saljax_common.training.splits import DatasetUnion
from tests import toy

IDS = [f"{index:04}" for index in range(200)]


def get_validation_ids(ids, trained_digests=(), **changes):
    _, indices = splits.split_by_id(ids, TrainingConfig(**changes), trained_digests)
    return {ids[index] for index in indices}


@given(st.integers(2, 200), st.integers(0, 99), st.floats(0.01, 0.99))
def test_split_is_a_partition_into_non_empty_sets(image_count, split_seed, fraction):
    config = TrainingConfig(split_seed=split_seed, validation_fraction=fraction)
    training, validation = splits.split_by_id(IDS[:image_count], config)
    assert training and validation
    assert sorted(training + validation) == list(range(image_count))


def test_split_depends_on_split_seed_and_ids_only():
    expected = get_validation_ids(IDS)
    assert len(expected) == 20
    assert get_validation_ids(IDS[::-1], seed=1) == expected
    assert get_validation_ids(IDS, split_seed=1) != expected
    assert len(get_validation_ids(["00", *IDS]) - expected) <= 1


def test_split_respects_maximum_sizes():
    config = TrainingConfig(max_training_images=7, max_validation_images=3)
    assert [*map(len, splits.split_by_id(IDS, config))] == [7, 3]


def test_id_in_two_datasets_is_in_one_split():
    ids = IDS + IDS[:100]
    training, validation = splits.split_by_id(ids, TrainingConfig())
    assert {ids[index] for index in training}.isdisjoint(ids[index] for index in validation)
    assert len(training) + len(validation) == 300


def test_trained_images_are_validation_images_only_as_a_last_resort(caplog):
    trained_digests = set(map(splits.hash_id, IDS[5:]))
    assert get_validation_ids(IDS, trained_digests) == set(IDS[:5])
    assert not caplog.text
    assert get_validation_ids(IDS[5:], trained_digests) == get_validation_ids(IDS[5:])
    assert "optimistic" in caplog.text


def test_bundled_model_validation_split_is_reconstructed():
    description = read_description(registry.locate_model("bsfe"))
    model = StoredModel("bsfe", description["config"], {}, description["trained_on"])

    class Ids(list):
        name, ids = "DUTS-TR", [f"{index:05}" for index in range(10_552)]

    expected = {Ids.ids[index] for index in np.random.default_rng(0).permutation(10_552)[:500]}
    trained_digests = splits.get_trained_digests(model, DatasetUnion([Ids()]))
    assert get_validation_ids(Ids.ids, trained_digests) == expected
    Ids.ids = IDS
    assert not splits.get_trained_digests(model, DatasetUnion([Ids()]))


def test_union_indexes_datasets_consecutively_with_unique_ids(disc_dataset, tmp_path):
    first = open_dataset(disc_dataset)
    second = open_dataset(toy.write_disc_dataset(tmp_path / "discs", 2, seed=1))
    union = DatasetUnion([first, second])
    assert union.ids[11:] == ["discs/11", "discs-2/00", "discs-2/01"]
    assert [union.image(index) for index in (11, 12)] == [first.image(11), second.image(0)]
    np.testing.assert_array_equal(union.mask(13), second.mask(1))
    assert DatasetUnion([first]).compute_fingerprint() == first.fingerprint
    assert union.compute_fingerprint() not in (first.fingerprint, second.fingerprint)


def test_images_of_the_validation_dataset_are_not_trained_on(disc_dataset, tmp_path, caplog):
    directory = toy.write_disc_dataset(tmp_path / "validation", 3, seed=1)
    shutil.copy(disc_dataset / "images/01.png", directory / "images")
    training, validation = (
        DatasetUnion([open_dataset(path)]) for path in (disc_dataset, directory)
    )
    split = splits.split_by_dataset(training, validation, TrainingConfig())
    assert split == ([0, *range(2, 12)], [0, 1, 2])
    assert "not training on 1 images that are in validation_dataset: 01" in caplog.text
    with pytest.raises(UsageError, match="Every image of discs is in validation_dataset"):
        splits.split_by_dataset(training, training, TrainingConfig())
