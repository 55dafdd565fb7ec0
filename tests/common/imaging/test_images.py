import functools
import io
import struct
import sys
import threading
import zlib

import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import ExifTags, Image, ImageOps

from saljax_common import imaging
from saljax_common.errors import PictureError
from saljax_common.imaging import decoding
from tests import images
from tests.dataset_files import make_orientation_exif
from tests.images import make_disc_alpha, make_disc_image, save_image


def read_working_rgb(source):
    return imaging.read_downscaled(source).rgb


def compute_mean_difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


def encode_image(image, file_format, **options):
    content = io.BytesIO()
    image.save(content, file_format, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("file_format", "mode", "options"),
    [
        ("JPEG", "RGB", {"quality": 95}),
        ("JPEG", "RGB", {"quality": 95, "progressive": True}),
        ("JPEG", "CMYK", {"quality": 95}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (160, 120))]}),
        ("PNG", "P", {}),
        ("PNG", "RGBA", {}),
        ("WEBP", "RGB", {"quality": 95}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "LAB", {}),
        ("BMP", "RGB", {}),
        ("GIF", "P", {"save_all": True, "append_images": [Image.new("P", (160, 120))]}),
        ("AVIF", "RGB", {"quality": 95}),
    ],
)
def test_every_format_decodes_regardless_of_file_extension(tmp_path, file_format, mode, options):
    image = Image.fromarray(make_disc_image()).convert(mode, palette=Image.Palette.ADAPTIVE)
    path = tmp_path / "image.PNG"
    path.write_bytes(encode_image(image, file_format, **options))
    downscaled = imaging.read_downscaled(path)
    assert downscaled.alpha is None
    assert compute_mean_difference(downscaled.rgb, make_disc_image()) < 2
    np.testing.assert_array_equal(read_working_rgb(path.read_bytes()), downscaled.rgb)
    np.testing.assert_array_equal(imaging.read_rgb(path), downscaled.rgb)


def test_heic_exif_orientation_is_applied(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.fromarray(make_disc_image())).save(
        tmp_path / "a.heic", quality=95, exif=make_orientation_exif(6).tobytes()
    )
    expected = np.rot90(make_disc_image(), -1)
    assert compute_mean_difference(read_working_rgb(tmp_path / "a.heic"), expected) < 3


def test_heic_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(PictureError, match=r"saljax\[heic\]"):
        read_working_rgb(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize(
    ("file_format", "dtype", "white_point"),
    [
        ("PNG", "u1", 255),
        ("PNG", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("PPM", "<u2", 65535),
        ("TIFF", "i4", 65535),
        ("TIFF", "f4", 1),
        ("TIFF", "f4", 255),
    ],
)
def test_grayscale_values_are_preserved_at_every_bit_depth(file_format, dtype, white_point):
    pixels = np.arange(256).reshape(16, 16)
    content = encode_image(Image.fromarray((pixels * white_point / 255).astype(dtype)), file_format)
    np.testing.assert_array_equal(read_working_rgb(content), np.dstack([pixels] * 3))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("file_format", "width"),
    [("JPEG", 160), ("JPEG", 2101), ("PNG", 160), ("TIFF", 160), ("TIFF", 1100), ("WEBP", 160)],
)
def test_exif_orientation_is_applied(orientation, file_format, width):
    stored = Image.fromarray(make_disc_image()).resize((width, width // 4))
    content = encode_image(stored, file_format, exif=make_orientation_exif(orientation))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))
    for source in (content, Image.open(io.BytesIO(content))):
        downscaled = imaging.read_downscaled(source)
        assert downscaled.shape == upright.shape[:2]
        expected = imaging.resize_image(upright, downscaled.rgb.shape[:2])
        assert compute_mean_difference(downscaled.rgb, expected) < 3
    assert imaging.read_rgb(content).shape == upright.shape


@pytest.mark.parametrize(
    "options",
    [
        {"exif": b"Exif\0\0not TIFF"},
        {"exif": make_orientation_exif(0)},
        {"icc_profile": b"corrupt" * 30},
    ],
)
def test_corrupt_metadata_is_ignored(options):
    np.testing.assert_array_equal(
        read_working_rgb(encode_image(Image.fromarray(make_disc_image()), "PNG", **options)),
        make_disc_image(),
    )


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_rgb_profile_is_applied(file_format):
    stored = Image.fromarray(make_disc_image()[..., [1, 0, 2]])
    content = encode_image(stored, file_format, icc_profile=images.make_swapped_profile())
    assert compute_mean_difference(read_working_rgb(content), make_disc_image()) < 3


def test_grayscale_and_cmyk_profiles_are_applied():
    gray = encode_image(
        Image.new("L", (4, 4), 55), "PNG", icc_profile=images.make_linear_gray_profile()
    )
    assert compute_mean_difference(read_working_rgb(gray), np.full((4, 4, 3), 128)) <= 1
    cyan = Image.new("CMYK", (4, 4), (255, 0, 0, 0))
    content = encode_image(cyan, "TIFF", icc_profile=images.make_black_ink_profile())
    assert read_working_rgb(content).min() > 250


@pytest.mark.parametrize("size", [(120, 160), (900, 1300)])
def test_transparent_pixels_affect_neither_input_nor_map(size):
    alpha = np.uint8(255 * (make_disc_alpha(*size) > 0.5))
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    noisy_rgb = np.where(alpha[..., None] > 0, make_disc_image(*size), noise)
    first, second = (
        imaging.read_downscaled(np.dstack([rgb, alpha]))
        for rgb in (make_disc_image(*size), noisy_rgb)
    )
    np.testing.assert_array_equal(first.rgb, second.rgb)
    corrected_map = first.correct_map(np.ones((8, 8), np.float32))
    np.testing.assert_array_equal(corrected_map > 0, first.alpha > 0)
    np.testing.assert_array_equal(first.correct_map(corrected_map), corrected_map)


@pytest.mark.parametrize(("dtype", "transparent_value"), [("u1", 7), ("u2", 7 * 257)])
def test_transparent_color_key_becomes_alpha(dtype, transparent_value):
    content = encode_image(
        Image.fromarray(np.array([[transparent_value, 0]], dtype)),
        "PNG",
        transparency=transparent_value,
    )
    assert imaging.read_downscaled(content).alpha.tolist() == [[0, 255]]


def test_white_shape_on_transparency_is_flattened_onto_black():
    rgba = np.dstack([np.full((120, 160, 3), 255), 255 * make_disc_alpha()]).astype(np.uint8)
    assert np.ptp(read_working_rgb(rgba)) == 255


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (200, 10, 90), (9, 9, 9, 0)])
def test_blank_image_has_an_all_zero_map(color):
    downscaled = imaging.read_downscaled(np.full((30, 40, len(color)), color, np.uint8))
    assert not downscaled.correct_map(np.ones((8, 8), np.float32)).any()


def test_image_with_one_distinct_pixel_is_not_blank():
    rgb = np.zeros((30, 40, 3), np.uint8)
    rgb[2, 3, 2] = 40
    assert imaging.read_downscaled(rgb).correct_map(np.ones((8, 8), np.float32)).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 1024), (1024, 700)])
def test_small_images_are_not_downscaled(tmp_path, shape):
    rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    np.testing.assert_array_equal(read_working_rgb(save_image(tmp_path / "a.bmp", rgb)), rgb)


@pytest.mark.parametrize("shape", [(1501, 2103), (600, 20_000), (9000, 1)])
def test_large_jpeg_and_png_downscale_to_similar_pixels(shape):
    image = Image.fromarray(make_disc_image()).resize(shape[::-1])
    from_png = imaging.read_downscaled(encode_image(image, "PNG", compress_level=0))
    from_jpeg = imaging.read_downscaled(encode_image(image, "JPEG", quality=95))
    assert from_png.shape == from_jpeg.shape == shape
    assert from_png.rgb.size <= 3 * 1024**2
    assert min(from_png.rgb.shape[:2]) >= min(*shape, 100)
    thumbnails = [imaging.resize_image(result.rgb, (96, 96)) for result in (from_png, from_jpeg)]
    assert compute_mean_difference(*thumbnails) < 1


def test_read_downscaled_does_not_modify_its_pil_argument():
    content = encode_image(Image.new("RGB", (2400, 100)), "JPEG", exif=make_orientation_exif(6))
    image = Image.open(io.BytesIO(content))
    assert imaging.read_downscaled(image).shape == (2400, 100)
    assert image.size == (2400, 100)
    assert image.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("size", [(13_000, 13_000), (60_000, 60_000), (600_000, 1)])
def test_oversized_image_is_rejected_from_its_header(size):
    content = encode_image(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    with pytest.raises(PictureError, match="too large: the limits are 160 megapixels"):
        read_working_rgb(
            content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
        )


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif", "avif"])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.7])
def test_truncated_file_error_names_the_file(tmp_path, suffix, kept_fraction):
    path = save_image(tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(PictureError, match=rf"a\.{suffix}: .*(empty|corrupt|not a JPEG)"):
        read_working_rgb(path)


def test_other_array_dtypes_and_layouts_are_converted():
    rgb = make_disc_image()
    for array in (rgb / 255, np.uint16(rgb) * 257, np.asfortranarray(rgb)):
        np.testing.assert_array_equal(read_working_rgb(array), rgb)
    for gray in (rgb[..., 0], rgb[..., :1]):
        np.testing.assert_array_equal(read_working_rgb(gray), rgb[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_disc_image().astype(float), "floats from 0 to 1, not float64 from 30 to 220"),
        (np.full((4, 4), np.nan), "floats from 0 to 1"),
        (make_disc_image().astype(int), "pass uint8"),
        (make_disc_image().transpose(2, 0, 1), "channels last"),
        (make_disc_image()[None], "one image"),
        (make_disc_image()[:0], r"not \[0, 160, 3\]"),
        (["a.jpg"], "pass a path.*not list"),
        ("missing.jpg", "missing.jpg: no such file"),
    ],
)
def test_invalid_source_error_states_the_expected_input(source, message):
    with pytest.raises(PictureError, match=message):
        read_working_rgb(source)


@given(st.integers(0, 99), st.integers(1, 200), st.integers(1, 200))
def test_quantize_map_is_within_one_of_the_resized_float_map(seed, height, width):
    saliency = np.random.default_rng(seed).random((24, 24), np.float32)
    expected = np.rint(255 * imaging.resize_image(saliency, (height, width)))
    assert np.abs(imaging.quantize_map(saliency, (height, width)) - expected).max() <= 1


@functools.cache
def encode_blank_png(megapixels):
    content = io.BytesIO()
    Image.new("1", (10_000, 100 * megapixels)).save(content, "png")
    return content.getvalue()


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("first_megapixels", "second_megapixels", "is_concurrent"),
    [(50, 50, True), (50, 51, False), (101, 3, False), (3, 101, False), (101, 2, True)],
)
def test_threads_open_at_most_100_megapixels_at_once(
    first_megapixels, second_megapixels, is_concurrent
):
    first, second = map(encode_blank_png, (first_megapixels, second_megapixels))
    second_is_open = threading.Event()

    def open_second():
        with decoding.open_image(second):
            second_is_open.set()

    with decoding.open_image(first), decoding.open_image(first):  # One thread reserves only once.
        threading.Thread(target=open_second, daemon=True).start()
        assert second_is_open.wait(timeout=30 if is_concurrent else 0.5) == is_concurrent
    assert second_is_open.wait(timeout=30)
