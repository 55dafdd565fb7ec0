import pytest

from saljax.evaluation import compare, evaluate
from saljax.scoring.pairing import pair_maps
from saljax_common.datasets import open_dataset
from saljax_common.errors import UsageError
from tests.dataset_files import IMAGE, save_array, write_dataset_files

DATASET_FILES = "images/a.jpg images/a_1.jpg images/a_2.jpg masks/a.png masks/a_1.png"


def write_files(tmp_path, maps, dataset_files=DATASET_FILES):
    maps_directory = write_dataset_files(tmp_path / "maps", maps)
    return maps_directory, open_dataset(write_dataset_files(tmp_path / "dataset", dataset_files))


def write_and_pair_maps(*arguments):
    return list(pair_maps(*write_files(*arguments)).values())


@pytest.mark.parametrize(
    ("maps", "unrelated_files"),
    [
        ("a.png a_1.jpg", "a_2.png z.png"),
        ("a_RC.png a_1_RC.png", "a_2_RC.png"),
        ("a_224.png a_1_224.png", ""),
        ("a.png a_1.png", "a_mask.png a_cutout.png a_overlay.png a_7.png"),
        ("a.jpg.png a_1.png", "a.bmp.png"),
        ("images/a.png images/a_1.png", "masks/a.png masks/a_1.png"),
    ],
)
def test_pair_maps_accepts_common_naming_schemes(tmp_path, maps, unrelated_files):
    assert write_and_pair_maps(tmp_path, f"{maps} {unrelated_files}") == maps.split()


@pytest.mark.parametrize("maps", ["D/1.png P/1.png", "D/Src/1.png P/Src/1.png", "D_1.png P_1.png"])
def test_pair_maps_supports_dataset_with_subdirectories(tmp_path, maps):
    dataset_files = "D/Src/1.jpg D/Src/1.png P/Src/1.jpg P/Src/1.png"
    assert write_and_pair_maps(tmp_path, maps, dataset_files) == maps.split()


@pytest.mark.parametrize(
    ("maps", "message"),
    [
        ("a_1.png a_2.png a_3.png", r"no map for 1 of 2 masks: a\."),
        ("a_cutout.png a_1.png", r"no map for 1 of 2 masks: a\."),
        ("a_edge.png a_1.png", r"no map for 1 of 2 masks: a\."),
        ("a_old.png a_1.png", r"no map for 1 of 2 masks: a\."),
        ("a_edge.png a_1_edge.png", "no map for 2 of 2"),
        ("a.png a.jpg a_1.png", "a.jpg or a.png"),
        ("a_RC.png a_HC.png a_1_RC.png", "a_HC.png or a_RC.png"),
        ("a_RC.png a_1_HC.png", "suffixes differ"),
    ],
)
def test_evaluate_reports_missing_or_ambiguous_map(tmp_path, maps, message):
    with pytest.raises(UsageError, match=message):
        evaluate(*write_files(tmp_path, maps))


def test_compare_rejects_map_shared_by_different_images(tmp_path):
    datasets = [write_dataset_files(tmp_path / name, "img/1.jpg gt/1.png") for name in "AB"]
    save_array(datasets[1] / "img/1.jpg", ~IMAGE)
    with pytest.raises(UsageError, match=r"different images in A and B: .* subdirectory"):
        compare([write_dataset_files(tmp_path / "flat", "1.png")], datasets)
    results = compare([write_dataset_files(tmp_path / "net", "A/1.png B/1.png")], datasets)
    rows = [(result.dataset, result.method, result["mae"]) for result in results]
    assert rows == [("A", "net", 0), ("B", "net", 0)]
