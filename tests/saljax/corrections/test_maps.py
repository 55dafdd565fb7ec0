"""Corrects one image of two overlapping balls and a small third one, with the bundled features."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

import saljax
from launch import model_flags
from launch.dispatch import dispatch_command
from saljax.corrections import views
from tests.dataset_files import make_orientation_exif

Y, X = np.indices((240, 400))
BALLS = [
    (100, 130, 70, (220, 60, 40)),
    (200, 120, 70, (230, 120, 30)),
    (350, 60, 28, (40, 90, 200)),
]
REAR_DISC, FRONT, SMALL = (np.hypot(X - x, Y - y) < radius for x, y, radius, _ in BALLS)
REAR = REAR_DISC & ~FRONT
PLAIN_MAP = (REAR | FRONT).astype(np.float32)
REAR_BOX, FRONT_BOX = (25, 55, 160, 205), (125, 45, 275, 195)


@pytest.fixture(scope="module")
def image():
    pixels = np.random.default_rng(0).normal(205, 3, (*X.shape, 3))
    for x, y, radius, color in BALLS:
        shading = 1 - 0.4 * np.hypot(X - x + radius / 3, Y - y + radius / 3) / radius
        is_inside = np.hypot(X - x, Y - y) < radius
        pixels[is_inside] = shading[is_inside, None] * color
    return pixels.astype(np.uint8)


def draw_hints(keep=None, erase=None):
    hints = Image.new("RGBA", X.shape[::-1])
    for line, color in ((keep, "white"), (erase, "black")):
        if line:
            ImageDraw.Draw(hints).line(line, color, width=8)
    return hints


def compute_iou(mask, expected):
    return np.count_nonzero(mask & expected) / np.count_nonzero(mask | expected)


CASES = {
    "box on rear": (REAR_BOX, None, REAR),
    "box on front": (FRONT_BOX, None, FRONT),
    "box on missed object": ((312, 22, 388, 98), None, SMALL),
    "box clips object": ((20, 40, 280, 180), None, (REAR | FRONT) & (Y < 180)),
    "both strokes": (None, draw_hints((80, 90, 90, 170), (200, 80, 210, 160)), REAR),
    "stroke crosses outline": (None, draw_hints((120, 120, 240, 120), (70, 90, 80, 170)), FRONT),
    "erase only": (None, draw_hints(erase=(80, 90, 90, 170)), FRONT),
    "erase grazes object": (None, draw_hints(erase=(29, 5, 29, 235)), REAR | FRONT),
    "keep missed, erase rest": (None, draw_hints((340, 55, 360, 65), (60, 130, 240, 120)), SMALL),
    "box and keep": (FRONT_BOX, draw_hints((200, 80, 210, 160)), FRONT),
    "no strokes": (None, draw_hints(), REAR | FRONT),
}


@pytest.mark.parametrize("box, hints, expected", CASES.values(), ids=CASES)
def test_correction_selects_the_object(image, box, hints, expected):
    mask = saljax.correct(image, PLAIN_MAP, box=box, hints=hints) > 0.5
    assert compute_iou(mask, expected) > 0.95


def test_second_correction_reuses_the_features(image):
    saljax.correct(image, PLAIN_MAP, box=REAR_BOX)
    miss_count = views._compute_cached_view.cache_info().misses
    saljax.correct(Image.fromarray(image), PLAIN_MAP, box=FRONT_BOX)
    assert views._compute_cached_view.cache_info().misses == miss_count


def test_refinement_and_matting_do_not_restore_the_rejected_object(image):
    alpha = saljax.cutout(image, box=REAR_BOX)[..., 3]
    assert compute_iou(alpha > 127, REAR) > 0.95
    assert not alpha[ndimage.binary_erosion(FRONT, iterations=5)].any()


def test_command_applies_prompts_after_exif_rotation(image, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = saljax.Model.from_function(lambda rgb: PLAIN_MAP)
    monkeypatch.setattr(model_flags, "load_model", lambda *_: model)
    Image.fromarray(np.rot90(image)).save("a.png", exif=make_orientation_exif(6))
    draw_hints(erase=(80, 90, 90, 170)).save("hints.png")
    arguments = ["predict", "a.png", "--output_dir=out", "--output=mask,boxes"]
    for flag, expected in (("--box=25,55,160,205", REAR), ("--hints=hints.png", FRONT)):
        assert dispatch_command([*arguments, flag, "--resume"]) == 0
        assert compute_iou(np.asarray(Image.open("out/a_mask.png")) > 0, expected) > 0.95
        (found,) = json.loads((tmp_path / "out/a_boxes.json").read_text())["objects"]
        assert found["area"] == pytest.approx(expected.sum(), rel=0.05)
    assert dispatch_command([*arguments, "--box=0,0,240,400"]) == 1
    assert "outside the 400 x 240 image" in capsys.readouterr().err
