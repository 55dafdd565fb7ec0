import os
import shutil
import unicodedata

import numpy as np
import pytest

from saljax_common.datasets import open_dataset
from saljax_common.errors import PictureError, UsageError
from tests.dataset_files import IMAGE, MASK, make_orientation_exif, save_array, write_dataset_files


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Image/{}.jpg", "Mask/{}.png"),
        ("img/{}.jpg", "gt/{}.png"),
        ("SRC/{}.jpg", "GT/{}.png"),
        ("imgs/{}.png", "gt/{}.png"),
        ("images/{}.jpg", "ground_truth_mask/{}.png"),
        ("images/{}.jpg", "masks/{}_mask.png"),
        ("DUTS-TR-Image/{}.jpg", "DUTS-TR-Mask/{}.png"),
        ("DUT-OMRON-image/{}.jpg", "pixelwiseGT-new-PNG/{}.png"),
        ("DUT-OMRON-image/DUT-OMRON-image/{}.jpg", "DUT-OMRON-gt/pixelwiseGT-new-PNG/{}.png"),
        ("Imgs/{}.jpg", "Imgs/{}.png"),
        ("MSRA10K_Imgs_GT/Imgs/{}.jpg", "MSRA10K_Imgs_GT/Imgs/{}.png"),
        ("{}.jpg", "{}.png"),
    ],
)
def test_supported_layouts_open_and_ignore_unrelated_files(tmp_path, image_pattern, mask_pattern):
    names = [*map(image_pattern.format, "bac"), *map(mask_pattern.format, "ab")]
    write_dataset_files(tmp_path, " ".join(names))
    for directory in {(tmp_path / image_pattern).parent, (tmp_path / mask_pattern).parent}:
        for unrelated_name in ("Thumbs.db", ".DS_Store", "a.mat", "._a.png"):
            (directory / unrelated_name).write_text("unrelated")
    if image_pattern.endswith(".jpg"):
        save_array((tmp_path / image_pattern.format("a")).with_suffix(".bmp"), IMAGE)
    dataset = open_dataset(tmp_path)
    assert (dataset.ids, dataset.unmasked) == (["a", "b"], ["c"])
    assert dataset.image(0) == str(tmp_path / image_pattern.format("a"))
    np.testing.assert_array_equal(dataset.mask(1), MASK)


@pytest.mark.parametrize(
    ("names", "directory", "other_directory"),
    [
        ("HRSOD_{0}/{1}.jpg HRSOD_{0}_mask/{1}.png", "HRSOD_test", "HRSOD_train"),
        ("DIS-{0}/im/{1}.jpg DIS-{0}/gt/{1}.png", "DIS-test", "DIS-train"),
        (
            "{0}/Image/{1}.jpg {0}/GT_Object/{1}.png {0}/GT_Edge/{1}.png {0}/GT_Instance/{1}.png",
            "test",
            "train",
        ),
    ],
    ids=["HRSOD", "DIS5K", "COD10K"],
)
def test_archive_with_several_splits_opens_as_downloaded(
    tmp_path, names, directory, other_directory
):
    write_dataset_files(tmp_path, f"{names.format('test', '1#Bag#a')} {names.format('train', 'b')}")
    dataset = open_dataset(tmp_path / directory)
    assert dataset.ids == ["1#Bag#a"]
    assert os.path.samefile(
        dataset.get_mask_name(0), tmp_path / names.format("test", "1#Bag#a").split()[1]
    )
    with pytest.raises(UsageError, match=f"several datasets.*{directory}.*{other_directory}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("x/rgb/a.png", "y/z/alpha/a_mask.png"),
        ("rgb/a.jpg", "rgb/alpha/a.png"),
        ("alpha/rgb/a.jpg", "alpha/a.png"),
        ("all/a.jpg", "all/a.png"),
        ("all/a.png", "all/a_gt.png"),
    ],
)
def test_stated_directories_are_paired_in_any_layout(tmp_path, image_name, mask_name):
    write_dataset_files(tmp_path, f"{image_name} {mask_name}")
    image_path, mask_path = tmp_path / image_name, tmp_path / mask_name
    dataset = open_dataset(image_dir=image_path.parent, mask_dir=mask_path.parent)
    assert (dataset.ids, dataset.unmasked) == (["a"], [])
    assert (dataset.image(0), dataset.get_mask_name(0)) == (str(image_path), str(mask_path))


@pytest.mark.parametrize(
    "content",
    [
        "a\nc.1\n",
        "\ufeffc.1 \r\n\r\n# A comment.\r\na\r\na",
        '"a.jpg"\nimg\\c.1.jpg\n',
        "img/a.jpg gt/a.png\nimg/c.1.jpg,gt/c.1.png\n",
    ],
)
def test_ids_file_selects_a_subset(tmp_path, content):
    write_dataset_files(tmp_path, "img/a.jpg gt/a.png gt/b.png img/c.1.jpg gt/c.1.png img/d.jpg")
    (tmp_path / "ids.txt").write_bytes(content.encode())
    dataset = open_dataset(tmp_path, ids=tmp_path / "ids.txt")
    assert (dataset.ids, dataset.unmasked) == (["a", "c.1"], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": ["a", "b"]}, r"no mask for 'b' \(line 2\)"),
        ({"ids": ["a -1"]}, "no mask for 'a -1'"),
        ({"ids": []}, "lists no ids"),
        ({"ids": "missing.txt"}, "Cannot read the ids file missing.txt"),
        ({"image_dir": None}, "given together"),
        ({"image_dir": "missing"}, "image_dir=missing is not a directory"),
        ({"mask_encoding": "hard"}, "must be one of auto, binary"),
    ],
)
def test_invalid_dataset_option_raises_usage_error(tmp_path, options, message):
    write_dataset_files(tmp_path, "img/a.jpg gt/a.png")
    with pytest.raises(UsageError, match=message):
        open_dataset(**{"image_dir": tmp_path / "img", "mask_dir": tmp_path / "gt", **options})


def test_thur_ids_include_the_category(tmp_path):
    write_dataset_files(
        tmp_path, "Dog/Src/1.jpg Dog/Src/1.png Dog/Src/2.jpg Plane/Src/1.jpg Plane/Src/1.png"
    )
    dataset = open_dataset(tmp_path)
    assert (dataset.ids, dataset.unmasked) == (["Dog/1", "Plane/1"], ["Dog/2"])


def test_pascal_s_is_selected_from_its_multi_dataset_archive(tmp_path):
    write_dataset_files(tmp_path / "datasets", "imgs/pascal/1.jpg masks/pascal/1.png")
    write_dataset_files(tmp_path / "datasets", "imgs/bruce/2.jpg masks/bruce/2.png")
    assert open_dataset(tmp_path).ids == ["1"]
    assert open_dataset(tmp_path / "datasets/imgs/bruce").ids == ["2"]


@pytest.mark.parametrize("is_grayscale", [True, False])
def test_sed_mask_is_the_majority_vote_of_annotators(tmp_path, is_grayscale):
    save_array(tmp_path / "cow/src_color/cow.png", IMAGE)
    save_array(tmp_path / "cow/src_bw/cow.png", IMAGE[..., 0])
    background = IMAGE[..., [0, 0, 0]] if is_grayscale else IMAGE
    for annotator, shift in enumerate((0, 0, 5)):
        overlay = background.copy()
        overlay[np.roll(MASK, shift, 0)] = (255, 0, 0)
        overlay[20:, : 2 + 2 * annotator] = (0, 0, 255)
        save_array(tmp_path / f"cow/human_seg/cow_{annotator}.png", overlay)
    expected = MASK.copy()
    expected[20:, :4] = True
    np.testing.assert_array_equal(open_dataset(tmp_path).mask(0), expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images/a.jpg masks/a.png masks/b.png", "no image has the stem of the mask masks/b.png"),
        ("images/a.jpg images/a.png masks/a.png", "images/a.jpg or images/a.png"),
        ("images/a.jpg masks/a.png masks/a_gt.png", "masks/a.png or masks/a_gt.png"),
        ("images/a.jpg masks/a.png gt/a.png", "ambiguous directories: .*gt, .*masks"),
        ("TR/img/a.jpg TR/gt/a.png TE/img/a.jpg TE/gt/a.png", "several datasets.*TE.*TR"),
        ("a.jpg b.jpg", "no images with masks"),
        ("masks/a.png", "no images with masks"),
    ],
)
def test_invalid_pairings_raise_usage_error(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(write_dataset_files(tmp_path, names))


def test_stems_pair_across_unicode_normalization_forms(tmp_path):
    write_dataset_files(tmp_path, "images/é.jpg " + unicodedata.normalize("NFD", "masks/é.png"))
    assert open_dataset(tmp_path).ids == ["é"]


def test_fingerprint_depends_only_on_file_names_and_contents(tmp_path):
    original = write_dataset_files(tmp_path / "a", "img/1.jpg gt/1.png")
    fingerprint = open_dataset(original).fingerprint
    copy = shutil.copytree(original, tmp_path / "b", copy_function=shutil.copy)
    assert open_dataset(copy).fingerprint == fingerprint
    save_array(copy / "gt/1.png", MASK[::-1])
    assert open_dataset(copy).fingerprint != fingerprint
    renamed = write_dataset_files(tmp_path / "c", "img/2.jpg gt/2.png")
    assert open_dataset(renamed).fingerprint != fingerprint


@pytest.mark.parametrize("mask_ignores_exif", [True, False])
def test_mask_matches_the_exif_orientation_of_its_image(tmp_path, mask_ignores_exif):
    save_array(tmp_path / "images/a.jpg", IMAGE, exif=make_orientation_exif(6))
    upright_mask = np.rot90(MASK, -1)
    save_array(tmp_path / "masks/a.png", MASK if mask_ignores_exif else upright_mask)
    np.testing.assert_array_equal(open_dataset(tmp_path).mask(0), upright_mask)


def test_mask_may_differ_in_size_but_not_in_aspect_ratio(tmp_path):
    write_dataset_files(tmp_path, "images/a.jpg images/b.jpg")
    save_array(tmp_path / "masks/a.png", MASK[::2, ::2])
    save_array(tmp_path / "masks/b.png", MASK.T)
    dataset = open_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.mask(0), MASK)
    assert dataset.read_ground_truth(0).shape == (12, 16)
    with pytest.raises(PictureError, match=r"b\.jpg: the image is 32 × 24 but its mask is 24"):
        dataset.mask(1)
