import itertools
import os

import pytest

from saljax_common.datasets import open_dataset
from saljax_common.errors import UsageError
from saljax_common.imaging import directories
from tests.dataset_files import write_dataset_files


def test_walk_files_visits_each_directory_once_despite_symlink_cycles(tmp_path):
    write_dataset_files(tmp_path, "f/x.jpg")
    for source, target in itertools.permutations("abcdef", 2):
        (tmp_path / source).mkdir(exist_ok=True)
        (tmp_path / source / target).symlink_to(tmp_path / target)
    assert list(directories.walk_files(tmp_path)) == ["f/x.jpg"]
    assert list(directories.walk_files(tmp_path / "a")) == ["f/x.jpg"]


def test_walk_files_reports_nesting_beyond_max_depth(tmp_path):
    write_dataset_files(tmp_path, "a/" * directories.MAX_DEPTH + "x.jpg " + "b/" * 150 + "y.jpg")
    failures = []
    assert len(list(directories.walk_files(tmp_path, on_error=failures.append))) == 1
    assert failures == [f"{tmp_path / 'b'}: directories are nested more than 100 deep."]
    with pytest.raises(UsageError, match="100 deep"):
        list(directories.walk_files(tmp_path))


def test_dataset_ignores_pipes_and_system_directories(tmp_path):
    write_dataset_files(tmp_path, "img/a.jpg img/b.jpg gt/a.png gt/$RECYCLE.BIN/c.png")
    os.mkfifo(tmp_path / "gt/b.png")
    dataset = open_dataset(tmp_path)
    assert (dataset.ids, dataset.unmasked) == (["a"], ["b"]) and dataset.fingerprint
