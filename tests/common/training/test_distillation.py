import dataclasses
import shutil

import numpy as np
import pytest
from PIL import Image

from saljax_common.datasets import open_dataset
from saljax_common.errors import SaljaxError, UsageError
from saljax_common.serialization import read_model
from saljax_common.training import loop
from saljax_common.training.distillation import open_distillation
from saljax_common.training.examples import DatasetSplit
from saljax_common.training.splits import DatasetUnion
from tests import toy


@pytest.fixture
def config(disc_dataset, tmp_path):
    """Returns a config with constant teacher maps: 204 if labeled, 102 if unlabeled."""
    for name in ("maps/nested", "unlabeled/nested"):
        (tmp_path / name).mkdir(parents=True)
    for path in (disc_dataset / "images").iterdir():
        Image.new("L", (24, 20), 204).save(tmp_path / "maps" / path.name)
    for image_id in ("first", "nested/second"):
        Image.new("RGB", (30, 20), "red").save(tmp_path / f"unlabeled/{image_id}.jpg")
        Image.new("L", (30, 20), 102).save(tmp_path / f"maps/{image_id}.png")
    (tmp_path / "unlabeled/.DS_Store").write_bytes(b"\0")
    (tmp_path / "unlabeled/notes.txt").write_text("Not an image.")
    directories = {"teacher_maps": "maps", "unlabeled_images": "unlabeled"}
    paths = {field: str(tmp_path / name) for field, name in directories.items()}
    return toy.Config(steps=4, teacher_weight=0.25, **paths)


def run_training(config, disc_dataset, workdir):
    loop.run_training(toy.make_task(config), open_dataset(disc_dataset), workdir)


def test_targets_blend_maps_into_masks_and_label_unlabeled_images(config, disc_dataset):
    dataset = DatasetUnion([open_dataset(disc_dataset)])
    split = DatasetSplit(config, dataset, [3], 0, open_distillation(config, dataset, [3], None))
    assert len(split) == 3
    np.testing.assert_array_equal(split[0][1], np.where(dataset.mask(3), 242, 51))
    for index in (1, 2):
        np.testing.assert_array_equal(split[index][1], np.full((20, 30), 102))


def test_map_needs_its_dataset_name_only_if_datasets_share_its_id(config, disc_dataset, tmp_path):
    other_directory = toy.write_disc_dataset(tmp_path / "other", 2, seed=1)
    dataset = DatasetUnion([open_dataset(disc_dataset), open_dataset(other_directory)])
    with pytest.raises(UsageError, match=r"no map for 1 of 4 .*: other/00$"):
        open_distillation(config, dataset, [3, 12], None)
    (tmp_path / "maps/other").mkdir()
    Image.new("L", (24, 20), 51).save(tmp_path / "maps/other/00.png")
    distillation = open_distillation(config, dataset, [3, 12], None)
    rgb = np.zeros((40, 48, 3), np.uint8)
    for image_id, expected in {"discs/03": 0.8, "other/00": 0.2}.items():
        np.testing.assert_allclose(distillation.get_soft_label(image_id, rgb), expected)


def test_teacher_model_labels_unlabeled_images(config, disc_dataset):
    config = dataclasses.replace(config, teacher="a", teacher_maps="")
    dataset = DatasetUnion([open_dataset(disc_dataset)])
    distillation = open_distillation(config, dataset, [3], lambda rgb: rgb[..., 0] / 255)
    rgb, target = DatasetSplit(config, dataset, [3], 0, distillation)[1]
    np.testing.assert_array_equal(target, rgb[..., 0])


@pytest.mark.parametrize("image_id", ["03", "nested/second"])
def test_missing_teacher_map_error_names_the_image(config, disc_dataset, tmp_path, image_id):
    (tmp_path / f"maps/{image_id}.png").unlink()
    with pytest.raises(UsageError, match=f"no map for 1 of 4 .*: {image_id}$"):
        open_distillation(config, DatasetUnion([open_dataset(disc_dataset)]), [2, 3], None)


@pytest.mark.parametrize(
    ("file_name", "message"), [("05.jpg", "share 1 ids.*: 05"), ("first.png", "id 'first'")]
)
def test_ambiguous_image_id_is_rejected(config, disc_dataset, tmp_path, file_name, message):
    shutil.copy(tmp_path / "unlabeled/first.jpg", tmp_path / "unlabeled" / file_name)
    with pytest.raises(UsageError, match=message):
        open_distillation(config, DatasetUnion([open_dataset(disc_dataset)]), [3], None)


def test_teacher_map_with_another_aspect_ratio_is_rejected(config, disc_dataset, tmp_path):
    Image.new("L", (20, 30)).save(tmp_path / "maps/first.png")
    with pytest.raises(SaljaxError, match=r"first\.png: the teacher map is 20 × 30"):
        run_training(config, disc_dataset, tmp_path / "run")


def test_unlabeled_images_require_a_teacher(config):
    with pytest.raises(UsageError, match="unlabeled_images"):
        dataclasses.replace(config, teacher_maps="")


@pytest.mark.parametrize(
    ("file_name", "field"),
    [("maps/first.png", "teacher_maps"), ("unlabeled/first.jpg", "unlabeled_images")],
)
def test_resume_rejects_changed_distillation_inputs(
    config, disc_dataset, tmp_path, file_name, field
):
    for _ in range(2):
        run_training(config, disc_dataset, tmp_path / "run")
    assert read_model(tmp_path / "run").trained_on["unlabeled_images"] == 2
    Image.new("L", (30, 20), 7).save(tmp_path / file_name)
    with pytest.raises(UsageError, match=f"another version of the files in {field}"):
        run_training(config, disc_dataset, tmp_path / "run")
