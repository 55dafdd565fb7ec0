"""Helpers that write small datasets and unusual PNG files."""

import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

MASK = np.zeros((24, 32), bool)
MASK[4:12, 8:24] = True
IMAGE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def save_array(path, content=MASK, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = content if isinstance(content, Image.Image) else Image.fromarray(content)
    image.save(path, **options)
    return path


def write_dataset_files(directory, names):
    """Writes the space-separated `names`: IMAGE for .jpg and .bmp, and MASK for the others."""
    for name in names.split():
        save_array(directory / name, IMAGE if name.endswith((".jpg", ".bmp")) else MASK)
    return directory


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def insert_png_chunk(png, chunk_type, content):
    """Returns `png` with an extra chunk after IHDR."""
    return png[:33] + _encode_chunk(chunk_type, content) + png[33:]


def encode_low_depth_png(pixels, bit_depth):
    """Returns a grayscale PNG of 2 or 4 bits, which Pillow cannot write."""
    bits = np.unpackbits(pixels[..., None], axis=2)[..., -bit_depth:].reshape(len(pixels), -1)
    rows = np.pad(np.packbits(bits, axis=1), ((0, 0), (1, 0)))
    header = struct.pack(">IIB4x", *pixels.shape[::-1], bit_depth)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows.tobytes())), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(_encode_chunk(*chunk) for chunk in chunks)


def _encode_chunk(chunk_type, content):
    return (
        struct.pack(">I4s", len(content), chunk_type)
        + content
        + struct.pack(">I", zlib.crc32(chunk_type + content))
    )
