import numpy as np
import pytest
from PIL import Image

from saljax_common.datasets import open_dataset
from saljax_common.errors import UsageError
from tests.dataset_files import IMAGE, MASK, save_array


def test_pairs_of_arrays_images_and_paths_form_a_dataset(tmp_path):
    pairs = [
        (IMAGE, MASK),
        (IMAGE / 255, MASK[..., None].astype(np.float32)),
        (Image.fromarray(IMAGE), MASK.astype(np.int64)),
        {"image": save_array(tmp_path / "a.png", IMAGE), "mask": save_array(tmp_path / "b.png")},
    ]
    dataset = open_dataset(pairs)
    assert dataset.ids == ["000000", "000001", "000002", "000003"]
    for pair in dataset:
        np.testing.assert_array_equal(pair["image"], IMAGE)
        np.testing.assert_array_equal(pair["mask"], MASK)
    assert open_dataset(pairs).fingerprint == dataset.fingerprint
    save_array(tmp_path / "b.png", MASK[::-1])
    assert open_dataset(pairs).fingerprint != dataset.fingerprint


def test_grain_source_keeps_its_ids(disc_dataset):
    grain, original = pytest.importorskip("grain"), open_dataset(disc_dataset)
    source = grain.MapDataset.source(original)
    dataset = open_dataset(source[2:5])
    np.testing.assert_equal(list(dataset), [original[index] for index in range(2, 5)])
    with pytest.raises(UsageError, match="finite"):
        open_dataset(source.repeat())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "non-empty sequence"),
        (iter([(IMAGE, MASK)]), "got a list_iterator"),
        ([IMAGE], "Item 0 .* got ndarray"),
        ([{"image": IMAGE, "label": MASK}], r"got the keys \['image', 'label'\]"),
        ([{"id": "a", "image": IMAGE, "mask": MASK}] * 2, "repeats the ids a"),
    ],
)
def test_invalid_sequence_raises_usage_error(source, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(source)
