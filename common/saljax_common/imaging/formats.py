"""Format-specific handling of what Pillow gets wrong: checksums, high bit depths and HDR."""

import io
import itertools
import re
import struct
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from saljax_common.errors import PictureError

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_HEIC_SIGNATURE = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_TIFF_SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|....ftypavi[fs]|"
    + b"|".join([_TIFF_SIGNATURE.pattern, _HEIC_SIGNATURE.pattern]),
    re.DOTALL,
)
_HIGH_BIT_DEPTH_JPEG_FRAME = re.compile(rb"\xff[\xc1-\xc3\xc9-\xcb]\0[\x0b\x11\x14]([\x09-\x10])")
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # Transfer functions, by their ITU-T H.273 codes.
_MODE_BY_PHOTOMETRIC = {"MINISWHITE": "L", "MINISBLACK": "L", "RGB": "RGB", "SEPARATED": "CMYK"}
_PREFIX_BYTES = 1 << 17


class ImageHeader(NamedTuple):
    """An image file that is open but not decoded.

    Attributes:
        size: The (width, height).
        image: The lazy Pillow image. If `decode_samples` is set, only its metadata is valid.
        decode_samples: For a file that Pillow cannot decode correctly, a function that returns
            the samples [H, W, C] and their Pillow mode, such as "RGBA".
    """

    size: tuple[int, int]
    image: Image.Image
    decode_samples: Callable[[], tuple[np.ndarray, str]] | None = None


def read_header(file: IO[bytes]) -> ImageHeader:
    """Opens an image file without decoding its pixels.

    Args:
        file: A seekable binary file, which must stay open until the image is decoded.

    Returns:
        The header. If the file declares color primaries, `image.info["primaries"]` holds their
        ITU-T H.273 code.

    Raises:
        PictureError: If the file is empty, is HDR, or has an unsupported format. A corrupt file
            can also raise any of its decoder's exceptions.
    """
    prefix = file.read(_PREFIX_BYTES)
    file.seek(0)
    if not prefix:
        raise PictureError("the file is empty")
    if prefix.startswith(b"\x89PNG"):
        return _open_png(file)
    if _TIFF_SIGNATURE.match(prefix):
        return _open_tiff(file)
    try:
        image: Image.Image = Image.open(file, formats=_PILLOW_FORMATS)
    except Image.UnidentifiedImageError:
        _check_is_heic(prefix)
        image = _open_heic(file)
    if nclx := image.info.get("nclx_profile"):
        _record_color_space(image, nclx["color_primaries"], nclx["transfer_characteristics"])
    elif image.format == "AVIF" and (box := re.search(rb"colrnclx(....)", prefix, re.DOTALL)):
        _record_color_space(image, *struct.unpack(">HH", box[1]))
    elif tag := re.search(rb"cicp\0{4}(..)", image.info.get("icc_profile") or b"", re.DOTALL):
        _record_color_space(image, *tag[1])
    return ImageHeader(image.size, image)


def _check_is_heic(prefix: bytes) -> None:
    """Raises `PictureError` with the reason that Pillow rejected a file, unless it is HEIC."""
    if not SIGNATURES.match(prefix):
        raise PictureError("not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image")
    if prefix.startswith(b"\xff\xd8") and (frame := _HIGH_BIT_DEPTH_JPEG_FRAME.search(prefix)):
        raise PictureError(f"{ord(frame[1])}-bit JPEG is not supported: save it with 8 bits")
    if not _HEIC_SIGNATURE.match(prefix):
        raise PictureError("the image header is corrupt, or Pillow does not support its encoding")


def _open_heic(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise PictureError("HEIC needs an extra: pip install 'saljax[heic]'") from None
    file.seek(0)
    return HeifImageFile(file)


def _record_color_space(image: Image.Image, primaries_code: int, transfer_code: int) -> None:
    """Stores `primaries_code` in `image.info`, and rejects HDR transfer functions."""
    if transfer_code in _HDR_TRANSFERS:
        raise PictureError(f"the image is HDR ({_HDR_TRANSFERS[transfer_code]}): export it as SDR")
    image.info["primaries"] = primaries_code


def _open_png(file: IO[bytes]) -> ImageHeader:
    chunks, oversized_spans = _read_png_chunks(file)
    if oversized_spans:  # Pillow rejects a file with a long text chunk, such as an edit history.
        file.seek(0)
        content, offsets = file.read(), [0, *itertools.chain(*oversized_spans), None]
        remaining_spans = itertools.batched(offsets, 2)
        file = io.BytesIO(b"".join(content[start:end] for start, end in remaining_spans))
    file.seek(0)
    image = Image.open(file, formats=["PNG"])
    bit_depth, color_type = chunks[b"IHDR"][8:10]
    if b"cICP" in chunks:
        _record_color_space(image, *chunks[b"cICP"][:2])
    if b"eXIf" in chunks:
        image.info["exif"] = chunks[b"eXIf"]
    if color_type == 0 and bit_depth in (2, 4) and b"tRNS" in chunks:
        # Pillow scales the gray values to 8 bits, but not the transparent value.
        image.info["transparency"] = int.from_bytes(chunks[b"tRNS"]) * 255 // (2**bit_depth - 1)
    if bit_depth < 16:
        return ImageHeader(image.size, image)

    def decode_samples() -> tuple[np.ndarray, str]:
        import imagecodecs

        file.seek(0)
        samples = np.atleast_3d(imagecodecs.png_decode(file.read()))
        return samples, ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]

    return ImageHeader(image.size, image, decode_samples)


def _read_png_chunks(file: IO[bytes]) -> tuple[dict[bytes, bytes], list[tuple[int, int]]]:
    """Returns a PNG's metadata chunks by type, and the byte spans of oversized text chunks.

    Verifies every CRC. Pillow skips those of IDAT, so it can decode a corrupt mask without error.
    """
    file_size, chunks, oversized_spans = file.seek(0, io.SEEK_END), {}, []
    file.seek(8)
    while b"IEND" not in chunks and (start := file.tell()) < file_size:
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        content = file.read(min(length, file_size - start))
        if file.read(4) != struct.pack(">I", zlib.crc32(content, zlib.crc32(chunk_type))):
            raise ValueError(f"checksum mismatch in chunk {chunk_type.decode('latin1')!r}")
        if chunk_type in (b"iTXt", b"zTXt") and _is_oversized_text(content):
            oversized_spans.append((start, file.tell()))
        elif chunk_type != b"IDAT":
            chunks[chunk_type] = content
    return chunks, oversized_spans


def _is_oversized_text(content: bytes) -> bool:
    """Returns whether a text chunk's decompressed size reaches Pillow's limit."""
    stream = re.search(rb"\0(x[\x01\x5e\x9c\xda].*)", content, re.DOTALL)
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    try:
        return len(zlib.decompressobj().decompress(stream[1] if stream else b"", limit)) == limit
    except zlib.error:  # The chunk is not compressed.
        return False


def _open_tiff(file: IO[bytes]) -> ImageHeader:
    try:
        image: Any = Image.open(file, formats=["TIFF"])
        bit_depth = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
        # Pillow recognizes WebP compression, but its libtiff is built without that codec.
        is_unsigned = set(image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))) == {1}
        if bit_depth <= 8 and is_unsigned and image.info["compression"] != "webp":
            return ImageHeader(image.size, image)
    except (OSError, ValueError):  # Pillow supports few TIFF layouts and compression schemes.
        pass
    import tifffile

    file.seek(0)
    pages = tifffile.TiffFile(file).pages
    page = pages.first
    photometric = tifffile.PHOTOMETRIC(page.photometric).name
    mode = _MODE_BY_PHOTOMETRIC.get(photometric)
    # ExtraSamples is 1 for premultiplied alpha, and 2 for straight alpha.
    has_alpha = page.extrasamples[:1] in ((1,), (2,))
    is_multiband = mode == "L" and page.samplesperpixel > 1 + has_alpha
    if not mode or is_multiband or page.imagedepth > 1 or page.samplesperpixel > 5:
        raise PictureError(
            f"a {photometric} TIFF with {page.samplesperpixel} channels of {page.bitspersample} "
            "bits is not supported: save it as grayscale or RGB"
        )
    if has_alpha and mode != "CMYK":
        mode += "a" if page.extrasamples[0] == 1 else "A"
    placeholder = Image.new("1", (1, 1))
    placeholder.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    placeholder.info = {
        "icc_profile": page.iccprofile,
        "exif": placeholder.getexif().tobytes(),
        "has_more_frames": len(pages) > 1,
        "negative": photometric == "MINISWHITE",
    }
    if page.resolutionunit != 1:
        placeholder.info["dpi"] = page.get_resolution("inch")

    def decode_samples() -> tuple[np.ndarray, str]:
        array = page.asarray(squeeze=False, maxworkers=1)  # [planes, depth, H, W, channels]
        samples = np.moveaxis(array[:, 0], 0, -1).reshape(*array.shape[2:4], -1)[..., : len(mode)]
        if page.sampleformat == 1 and page.bitspersample not in (8, 16, 32):
            samples = samples / np.float32(2**page.bitspersample - 1)
        return samples, mode

    return ImageHeader((page.imagewidth, page.imagelength), placeholder, decode_samples)
