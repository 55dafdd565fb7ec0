"""Detects truncated video files from their headers, since FFmpeg treats truncation as the end."""

import os
from typing import IO

_EBML_MAGIC, _SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ESSENTIAL_BOXES = (b"mdat", b"moov", b"moof")


def is_truncated(file: IO[bytes]) -> bool:
    """Returns whether an MP4, MOV, Matroska, AVI or WebP `file` is shorter than it declares."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(128)
    if header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:8], "little")
        return file_size < 8 + size < 0xFFFFFFFF  # The maximum marks an unknown size.
    if header.startswith(_EBML_MAGIC):
        return _get_segment_end(header) > file_size
    return header[4:8] in (b"ftyp", b"wide", *_ESSENTIAL_BOXES) and _has_truncated_box(
        file, file_size
    )


def _get_segment_end(header: bytes) -> int:
    """Returns the end offset of a Matroska file's segment, or 0 if it is unknown."""
    prefix, _, size_bytes = header.partition(_SEGMENT_ID)
    if not size_bytes:
        return 0
    byte_count = 9 - size_bytes[0].bit_length()
    max_size = (1 << 7 * byte_count) - 1
    size = int.from_bytes(size_bytes[:byte_count]) & max_size
    return 0 if size == max_size else len(prefix) + len(_SEGMENT_ID) + byte_count + size


def _has_truncated_box(file: IO[bytes], file_size: int) -> bool:
    offset = 0
    while offset < file_size:
        file.seek(offset)
        header = file.read(16)
        size = int.from_bytes(header[:4])
        size = int.from_bytes(header[8:]) if size == 1 else size
        if size < 8:  # Size 0 extends to the end of the file.
            return False
        offset += size
        if offset > file_size:  # Cameras may append data that is not a box.
            return header[4:8] in _ESSENTIAL_BOXES
    return False
