"""Provenance metadata, which identifies an output's inputs and shows whether it has been edited.

The metadata and the output are one file, so a crash cannot make them disagree, and concurrent runs
share no state. The content digest covers the encoded pixels and every other byte of the file, so it
is exact for lossy formats, JSON and video, and is verified without decoding.
"""

import contextlib
import mmap
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from saljax_common import hashing
from saljax_common.errors import PictureError
from saljax_common.runtime import overwrite_guard

_DIGEST_LENGTH = 32
_XMP_TEMPLATE = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:CreatorTool="{}"/>'
    "</rdf:RDF></x:xmpmeta>"
)
_PNG_CHUNK_PREFIX = b"tEXtSoftware\0"
_PROVENANCE_PATTERN = re.compile(
    rb"saljax ([0-9a-f]{32}) (object|empty)(?: ([0-9a-f]{32}) ([0-9a-f]{32}))?"
)
_SEARCH_BYTES = 1 << 18  # At each end of a file: WebP and MP4 store their metadata last.
_END_MARKERS = ((b"\x89PNG", rb"IEND"), (b"\xff\xd8", rb"\xff\xd9"), (b'{"software', rb"\]\s*\}"))


class Provenance(NamedTuple):
    """The provenance metadata of one output file.

    Attributes:
        digest: 32 hexadecimal digits that identify the input's content, the model and the settings.
        has_object: Whether the model found a salient object.
        source_digest: `hash_source` of the input. Empty in the outputs of earlier versions.
    """

    digest: str
    has_object: bool
    source_digest: str = ""

    @property
    def text(self) -> str:
        """The text to store in the file. It ends in a placeholder, which `sign_content` fills."""
        text = f"saljax {self.digest} {'object' if self.has_object else 'empty'}"
        return f"{text} {self.source_digest} {'0' * _DIGEST_LENGTH}" if self.source_digest else text

    @property
    def xmp(self) -> bytes:
        """An XMP packet that stores `text`, for JPEG and WebP."""
        return _XMP_TEMPLATE.format(self.text).encode()


def hash_source(source: Any) -> str:
    """Returns 32 hexadecimal digits for an input file's content, whatever its name or directory.

    Args:
        source: The file's path or content.

    Raises:
        PictureError: If the file cannot be read.
    """
    if isinstance(source, bytes):
        return hashing.hash_bytes(source)[:_DIGEST_LENGTH]
    try:
        return hashing.hash_file(Path(source))[:_DIGEST_LENGTH]
    except OSError as error:
        raise PictureError(f"{source}: {str(error.strerror).lower()}.") from error


def sign_content(content: bytes) -> bytes:
    """Returns a file's `content`, with the content digest in its `Provenance.text` filled in."""
    buffer = bytearray(content)
    _write_content_digest(buffer)
    return bytes(buffer)


def sign_file(path: Path) -> None:
    """Applies `sign_content` in place to the file at `path`, without reading it into memory."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as buffer:
        _write_content_digest(buffer)


def read_provenance(path: str | Path) -> Provenance | None:
    """Reads a file's provenance metadata without decoding the file, which may be truncated.

    Args:
        path: A file of any format.

    Returns:
        The metadata, or None if the file has none or cannot be read.
    """
    if not os.path.isfile(path):
        return None
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        content = file.read(_SEARCH_BYTES)
        if len(content) == _SEARCH_BYTES:
            file.seek(-_SEARCH_BYTES, os.SEEK_END)
            content += file.read()
        if match := _find_metadata(content):
            return Provenance(match[1].decode(), match[2] == b"object", (match[3] or b"").decode())
    return None


def is_unmodified(path: Path) -> bool:
    """Returns whether the file at `path` matches the content digest in its provenance metadata."""
    with (
        contextlib.suppress(OSError, ValueError),  # An empty file cannot be mapped.
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        match = _find_metadata(content)
        return bool(match and match[4] and match[4] == _hash_content(content, match))
    return False


def is_truncated(path: Path) -> bool:
    """Returns whether the output at `path` is a PNG, JPEG or JSON file without its end marker."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        prefix = file.read(16)
        for signature, end_marker in _END_MARKERS:
            if prefix.startswith(signature):
                return not re.search(end_marker, prefix + file.read())
    return False


def find_conflict(path: Path, source_digest: str) -> str:
    """Determines whether writing an output would destroy a file that saljax cannot regenerate.

    Args:
        path: The output's path.
        source_digest: `hash_source` of the output's input.

    Returns:
        "" if `path` is missing, is empty, is a truncated output, or is an unmodified output of the
        same input content. Otherwise `path` and the cause, for `overwrite_guard.reject_conflicts`.
    """
    if not overwrite_guard.has_content(path):
        return ""
    if not (metadata := read_provenance(path)):
        return f"{path} (not written by saljax)"
    if (metadata.source_digest == source_digest and is_unmodified(path)) or is_truncated(path):
        return ""
    if not metadata.source_digest:
        return f"{path} (written by an earlier saljax, so edits cannot be detected)"
    if metadata.source_digest != source_digest:
        return f"{path} (made from a different input)"
    return f"{path} (modified since saljax wrote it)"


def check_replaceable(paths: Iterable[Path], source_digest: str, overwrite: bool = False) -> None:
    """Checks that writing the outputs of one input would destroy no user data.

    Args:
        paths: The outputs' paths.
        source_digest: `hash_source` of the input.
        overwrite: Whether to skip the check.

    Raises:
        UsageError: If `find_conflict` reports any of `paths`.
    """
    if not overwrite:
        overwrite_guard.reject_conflicts(find_conflict(path, source_digest) for path in paths)


def _find_metadata(content: Any) -> re.Match[bytes] | None:
    """Returns the first match of the metadata. `find` is much faster than a pattern search."""
    offset = content.find(b"saljax ")
    return _PROVENANCE_PATTERN.search(content, offset) if offset >= 0 else None


def _hash_content(content: Any, match: re.Match[bytes]) -> bytes:
    """Hashes `content` without its content digest, and without the CRC that follows it in a PNG."""
    start, end = match.span(4)
    end += 4 * (content[:4] == b"\x89PNG")
    with memoryview(content) as view:
        return hashing.hash_chunks([view[:start], view[end:]])[:_DIGEST_LENGTH].encode()


def _write_content_digest(buffer: bytearray | mmap.mmap) -> None:
    match = _find_metadata(buffer)
    if not match or not match[4]:
        raise ValueError("the file contains no Provenance.text with a source_digest.")
    start, end = match.span(4)
    buffer[start:end] = _hash_content(buffer, match)
    if buffer[:4] == b"\x89PNG":
        chunk = buffer[match.start() - len(_PNG_CHUNK_PREFIX) : end]
        buffer[end : end + 4] = zlib.crc32(chunk).to_bytes(4)
