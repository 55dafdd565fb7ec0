import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from saljax.corrections.prompts import parse_correction
from saljax_common.errors import PictureError, UsageError
from tests.dataset_files import make_orientation_exif


def draw_hints(background=(0, 0, 0, 0), keep="white", erase="black"):
    hints = Image.new("RGBA", (60, 40), background)
    ImageDraw.Draw(hints).rectangle((5, 5, 20, 10), keep)
    ImageDraw.Draw(hints).rectangle((35, 20, 50, 30), erase)
    return hints


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "box", ["4,2,30,20", " 4, 2, 30, 20", "4 2 30 20", (4, 2, 30, 20), np.float32([4.2, 2, 30, 20])]
)
def test_box_notations_are_equivalent(box):
    assert parse_correction(box, None).box == (4, 2, 30, 20)


@pytest.mark.parametrize(
    "box, message",
    [
        ("1,2,3", "LEFT,TOP,RIGHT,BOTTOM"),
        ("1,2,nan,4", "LEFT,TOP,RIGHT,BOTTOM"),
        ((30, 2, 4, 20), "RIGHT must exceed LEFT"),
        ((0.1, 0.1, 0.9, 0.9), "not fractions"),
    ],
)
def test_invalid_box_is_rejected(box, message):
    with pytest.raises(UsageError, match=message):
        parse_correction(box, None)


@pytest.mark.parametrize("box", [(70, 0, 90, 20), (-1, 0, 20, 20), (0, 0, 60, 41)])
def test_box_outside_the_image_is_rejected(box):
    with pytest.raises(PictureError, match="outside the 60 x 40 image"):
        parse_correction(box, None).check_shape((40, 60))


def test_hints_of_another_size_are_rejected():
    with pytest.raises(UsageError, match="40 x 60 after its EXIF rotation, got 60 x 40"):
        parse_correction(None, draw_hints()).check_shape((60, 40))


@pytest.mark.parametrize(
    "hints",
    [
        np.asarray(draw_hints(background=(255, 255, 255, 0))),
        encode_image(draw_hints().convert("LA")),
        encode_image(draw_hints().quantize(4)),
        encode_image(draw_hints(), "WEBP", lossless=True),
        encode_image(draw_hints().rotate(90, expand=True), exif=make_orientation_exif(6)),
        draw_hints(keep=(250, 250, 245, 100), erase=(20, 20, 20, 100)),
        encode_image(draw_hints("gray").convert("RGB"), "JPEG", quality=90),
    ],
    ids=["array", "gray", "palette", "webp", "rotated", "translucent", "jpeg"],
)
def test_hints_encodings_are_equivalent(hints):
    expected = parse_correction(None, draw_hints())
    assert (expected.hints.keep.sum(), expected.hints.erase.sum()) == (16 * 6, 16 * 11)
    assert parse_correction(None, hints) == expected


@pytest.mark.parametrize(
    "hints",
    [
        draw_hints("white"),
        draw_hints(keep="lime", erase="red"),
        np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8),
    ],
    ids=["flattened", "colored", "photo"],
)
def test_ambiguous_hints_are_rejected(hints):
    with pytest.raises(UsageError, match="strokes on a transparent or gray background"):
        parse_correction(None, hints)


def test_thin_stroke_survives_downscaling():
    hints = np.zeros((30, 3000, 4), np.uint8)
    hints[:, 1501] = 255
    assert parse_correction(None, hints).hints.keep.sum() == 30


def test_path_is_rejected_if_paths_are_not_allowed(tmp_path):
    draw_hints().save(path := tmp_path / "hints.png")
    with pytest.raises(UsageError, match="not a path"):
        parse_correction(None, str(path), allow_paths=False)
