"""A valid file is either decoded correctly or rejected with an accurate error message."""

import io
import re
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from saljax_common import imaging
from saljax_common.errors import PictureError
from saljax_common.imaging import bit_depth
from tests.dataset_files import encode_low_depth_png, insert_png_chunk

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
RGB[0, 0] = 255
GRAY, RGB_FLOAT = RGB[..., 0], RGB / 255


def encode_tiff(samples, **options):
    content = io.BytesIO()
    tifffile.imwrite(
        content, samples, **{"photometric": "rgb" if samples.ndim > 2 else None} | options
    )
    return content.getvalue()


def scale_to_bit_depth(pixels, bits, dtype=np.uint16):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(dtype)


FILES = {
    "10 bits in a gray PNG": (imagecodecs.png_encode(scale_to_bit_depth(GRAY, 10)), GRAY),
    "12 bits in a color PNG": (imagecodecs.png_encode(scale_to_bit_depth(RGB, 12)), RGB),
    "16 bits in a color PNG": (imagecodecs.png_encode(scale_to_bit_depth(RGB, 16)), RGB),
    "12 bits and alpha": (
        imagecodecs.png_encode(
            np.dstack([scale_to_bit_depth(RGB, 12), scale_to_bit_depth(0 * GRAY + 255, 16)])
        ),
        RGB,
    ),
    "a dark 16-bit PNG": (imagecodecs.png_encode(scale_to_bit_depth(RGB // 20, 16)), RGB // 20),
    "12 bits in a TIFF": (encode_tiff(scale_to_bit_depth(RGB, 12), compression="lzw"), RGB),
    "white is zero": (encode_tiff(~scale_to_bit_depth(GRAY, 16), photometric="miniswhite"), GRAY),
    "planar": (
        encode_tiff(scale_to_bit_depth(RGB, 16).transpose(2, 0, 1), planarconfig="separate"),
        RGB,
    ),
    "WebP in a TIFF": (
        encode_tiff(RGB, compression="webp", compressionargs={"lossless": True}),
        RGB,
    ),
    "planar, 8 bits": (encode_tiff(RGB.transpose(2, 0, 1), planarconfig="separate"), RGB),
    "big-endian float": (
        encode_tiff(np.float32(RGB_FLOAT[..., 0]), byteorder=">", compression="zlib"),
        GRAY,
    ),
    "float color": (encode_tiff(np.float32(RGB_FLOAT)), RGB),
    "half floats": (encode_tiff(np.float16(RGB_FLOAT)), RGB),
    "uint32": (encode_tiff(scale_to_bit_depth(GRAY, 32, np.uint32)), GRAY),
    "rotated": (
        encode_tiff(scale_to_bit_depth(np.rot90(RGB), 16), extratags=[(274, "H", 1, 6)]),
        RGB,
    ),
    "oversized text chunk": (
        insert_png_chunk(
            imagecodecs.png_encode(RGB),
            b"iTXt",
            b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(bytes(3 << 20)),
        ),
        RGB,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_valid_file_decodes_to_the_expected_pixel_values(name):
    content, expected = FILES[name]
    for rgb in (imaging.read_rgb(content), imaging.read_downscaled(content).rgb):
        assert np.abs(rgb - np.atleast_3d(expected).astype(int)).max() <= 1


def read_output_pixels(source):
    return np.asarray(imaging.read_full_resolution(source).image).astype(int)


@pytest.mark.parametrize("bits", [8, 10, 12])
def test_dark_16_bit_image_is_amplified_only_for_the_model(bits):
    samples = scale_to_bit_depth(RGB, bits)
    for source in (imagecodecs.png_encode(samples), encode_tiff(samples), samples):
        np.testing.assert_array_equal(read_output_pixels(source), np.rint(samples / 257))
        assert np.abs(imaging.read_downscaled(source).rgb - RGB.astype(int)).max() <= 1


@pytest.mark.parametrize("highlight", [1.5, 40, 40.5, 3000])
def test_float_highlight_is_clipped(highlight):
    samples = np.float32(RGB_FLOAT)
    samples[0, 0] = highlight
    np.testing.assert_array_equal(read_output_pixels(encode_tiff(samples)), RGB)
    np.testing.assert_array_equal(imaging.read_downscaled(encode_tiff(samples)).rgb, RGB)


def test_faint_16_bit_map_is_amplified_only_for_normalization():
    samples = np.uint16([[0, 51, 204, 255]])
    assert bit_depth.quantize_map_samples(samples).tolist() == [[0, 0, 1, 1]]
    assert bit_depth.normalize_map_samples(samples).tolist() == [[0, 51, 204, 255]]


def test_png_gamma_and_primaries_are_applied():
    png = imagecodecs.png_encode(np.full((4, 4, 3), 55, np.uint8))
    for gamma, expected_value in ((100_000, 128), (45_455, 55)):
        content = insert_png_chunk(png, b"gAMA", struct.pack(">I", gamma))
        assert np.abs(imaging.read_rgb(content).astype(int) - expected_value).max() <= 1
    srgb_red_in_p3 = imagecodecs.png_encode(np.full((4, 4, 3), (234, 51, 35), np.uint8))
    red, green, blue = imaging.read_rgb(
        insert_png_chunk(srgb_red_in_p3, b"cICP", bytes([12, 13, 0, 1]))
    )[0, 0]
    assert red > 250 and max(green, blue) < 10


@pytest.mark.parametrize("bits", [2, 4])
def test_low_bit_depth_png_transparent_value_is_scaled(bits):
    content = insert_png_chunk(
        encode_low_depth_png(np.uint8([[0, 1, 2, 3]]), bits), b"tRNS", b"\0\2"
    )
    assert imaging.read_downscaled(content).alpha.tolist() == [[255, 255, 0, 255]]


def encode_heic(**options):
    heif, content = pytest.importorskip("pillow_heif"), io.BytesIO()
    heif.from_pillow(Image.fromarray(RGB)).save(content, save_nclx_profile=True, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("encode_file", "cause"),
    [
        (
            lambda: insert_png_chunk(imagecodecs.png_encode(RGB), b"cICP", bytes([9, 16, 0, 1])),
            r"HDR \(PQ",
        ),
        (
            lambda: re.sub(rb"(?s)nclx....", b"nclx\0\x09\0\x12", imagecodecs.avif_encode(RGB)),
            r"HDR \(HLG",
        ),
        (lambda: encode_heic(color_primaries=9, transfer_characteristics=16), r"HDR \(PQ"),
        (lambda: encode_tiff(np.float32(9 * RGB_FLOAT)), "range from 0 to 9"),
        (lambda: encode_tiff(np.float32(90 * RGB_FLOAT)), "range from 0 to 90"),
        (lambda: encode_tiff(GRAY.astype(np.int16) - 100), "range from -100"),
        (lambda: encode_tiff(scale_to_bit_depth(RGB, 16), photometric="cielab"), "CIELAB TIFF"),
        (
            lambda: imagecodecs.jpeg8_encode(scale_to_bit_depth(GRAY, 12), bitspersample=12),
            "12-bit JPEG",
        ),
    ],
)
def test_unsupported_file_error_states_the_cause(encode_file, cause):
    with pytest.raises(PictureError, match=cause) as error_info:
        imaging.read_rgb(encode_file())
    assert "corrupt" not in str(error_info.value)
