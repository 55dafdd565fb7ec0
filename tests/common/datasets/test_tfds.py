import pickle
import sys

import numpy as np
import pytest

from launch.dispatch import dispatch_command
from saljax.evaluation import evaluate
from saljax_common import imaging
from saljax_common.datasets import open_dataset
from saljax_common.errors import UsageError
from tests.dataset_files import IMAGE, MASK, make_orientation_exif, save_array, write_dataset_files

tfds = pytest.importorskip("tensorflow_datasets")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    directory = write_dataset_files(tmp_path / "My-Set", "img/a.jpg img/c.jpg gt/a.png gt/b.png")
    save_array(directory / "img/b.jpg", IMAGE, exif=make_orientation_exif(6))
    return directory


def test_tfds_copy_matches_its_source_directory(directory, capsys):
    assert dispatch_command(["tfds", str(directory)]) == 0
    assert capsys.readouterr().out == "tfds:my_set\n"
    datasets = copy, original = open_dataset("tfds:my_set"), open_dataset(directory)
    assert (copy.name, copy.ids, copy.unmasked) == ("My-Set", ["a", "b"], ["c"])
    for index in range(2):
        np.testing.assert_array_equal(copy.mask(index), original.mask(index))
        np.testing.assert_array_equal(
            *(imaging.read_rgb(dataset.image(index)) for dataset in datasets)
        )
    assert evaluate(lambda rgb: rgb[..., 0], copy) == evaluate(lambda rgb: rgb[..., 0], directory)
    np.testing.assert_equal(*(list(pickle.loads(pickle.dumps(dataset))) for dataset in datasets))
    data_source = tfds.builder_from_directory(
        directory.parent / "tfds/my_set/1.0.0"
    ).as_data_source()
    assert data_source["train"][1]["image"].shape == (32, 24, 3)
    assert data_source["train"][1]["mask"].shape == (32, 24, 1)
    assert "tensorflow" not in sys.modules


def test_rebuild_adds_a_version_only_after_a_change(directory, tmp_path, capsys):
    arguments = ["tfds", str(directory), "--name=mine", f"--data_dir={tmp_path / 'other'}"]
    assert dispatch_command(arguments) == dispatch_command(arguments) == 0
    save_array(directory / "gt/a.png", ~MASK)
    assert dispatch_command(arguments) == 0
    address = capsys.readouterr().out.splitlines()[-1]
    assert sorted(path.name for path in (tmp_path / "other/mine").iterdir()) == ["1.0.0", "2.0.0"]
    np.testing.assert_array_equal(open_dataset(address).mask(0), ~MASK)
    np.testing.assert_array_equal(open_dataset(f"{address}:1.0.0").mask(0), MASK)


@pytest.mark.parametrize("encoding", ["inverted", "soft"])
def test_tfds_copy_keeps_the_stated_mask_encoding(directory, encoding):
    save_array(directory / "gt/a.png", IMAGE[..., 0])
    assert dispatch_command(["tfds", str(directory), f"--mask_encoding={encoding}"]) == 0
    copy = pickle.loads(pickle.dumps(open_dataset("tfds:my_set")))
    assert copy.mask_encoding == encoding
    expected = open_dataset(directory, mask_encoding=encoding).mask(0)
    np.testing.assert_array_equal(copy.mask(0), expected)
    with pytest.raises(UsageError, match="build it again"):
        open_dataset("tfds:my_set", mask_encoding="labels")


def test_corrupt_file_is_reported_and_aborts_the_build(directory, capsys):
    (directory / "img/b.jpg").write_text("broken")
    assert dispatch_command(["tfds", str(directory)]) == 1
    assert "b.jpg" in capsys.readouterr().err
    with pytest.raises(UsageError, match="saljax tfds"):
        open_dataset("tfds:my_set")


def test_full_disk_and_missing_array_record_report_one_line_errors(directory, capsys, monkeypatch):
    def raise_disk_full(*_, **__):
        raise RuntimeError("write() failed: No space left on device")

    monkeypatch.setattr(
        "array_record.python.array_record_module.ArrayRecordWriter", raise_disk_full
    )
    assert dispatch_command(["tfds", str(directory)]) == 1
    assert "No space left" in capsys.readouterr().err.splitlines()[-1]
    monkeypatch.setitem(sys.modules, "array_record.python", None)
    assert dispatch_command(["tfds", str(directory)]) == 2
    assert "needs array_record" in capsys.readouterr().err
