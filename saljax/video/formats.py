"""The video formats, and the output options that apply to video. This module does not need PyAV."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from saljax.prediction.options import parse_output_options
from saljax_common.errors import UsageError

if TYPE_CHECKING:
    from saljax.prediction.outputs import OutputOptions

OUTPUT_FORMATS = ("mp4", "webm", "mov")
DEMUXERS = {
    "mov": ("mp4", "m4v", "mov", "3gp"),
    "matroska": ("mkv", "webm"),
    "avi": ("avi",),
    "mpegts": ("mts", "m2ts", "ts"),
    "mpeg": ("mpg", "mpeg"),
    "asf": ("wmv",),
    "flv": ("flv",),
    "ogg": ("ogv",),
}
"""The allowed FFmpeg demuxers, none of which is a playlist, and their usual file extensions."""
OUTPUT_KINDS = ("map", "mask", "cutout", "overlay")
_IMAGE_ONLY_OPTIONS = ("crop", "margin", "canvas", "box", "hints")


@dataclasses.dataclass(frozen=True)
class VideoOptions:
    """The outputs to write for each video.

    Attributes:
        frame_options: The options with which each frame is rendered.
        format: One of `OUTPUT_FORMATS`, or "" for each kind's default.
    """

    frame_options: "OutputOptions"
    format: str

    def get_format(self, kind: str) -> str:
        """Returns the format of the output `kind`: by default WebM with alpha, and MP4 without."""
        is_transparent = kind == "cutout" and self.frame_options.style.background is None
        return self.format or ("webm" if is_transparent else "mp4")

    def get_suffix(self, kind: str) -> str:
        """Returns the file name suffix of the output `kind`, such as `_mask.mp4`."""
        return f"{self.frame_options.get_suffix(kind).rpartition('.')[0]}.{self.get_format(kind)}"


def get_extension(path: str | os.PathLike[str]) -> str:
    """Returns the extension of `path`, in lowercase and without its dot."""
    return os.path.splitext(path)[1][1:].lower()


def is_video_path(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` has the extension of a video file, and is not a directory."""
    is_known = any(get_extension(path) in extensions for extensions in DEMUXERS.values())
    return is_known and not os.path.isdir(path)


def is_video_job(paths: Sequence[str], file_name: str, requested_format: str) -> bool:
    """Returns whether an input in `paths`, the output `file_name` or the format is a video's."""
    is_video_format = requested_format.lower().lstrip(".") in OUTPUT_FORMATS
    return is_video_format or any(map(is_video_path, [*paths, file_name]))


def parse_video_options(
    values: Mapping[str, Any], file_name: str = "", flag_prefix: str = "--"
) -> VideoOptions:
    """Validates output options for video.

    Args:
        values: The options that `parse_output_options` takes, except that "format" is one of
            `OUTPUT_FORMATS`.
        file_name: The name of the only output file, if any. Its extension selects the format.
        flag_prefix: The prefix of an option's name in error messages.

    Returns:
        The normalized options.

    Raises:
        UsageError: If an option is invalid, or does not apply to video.
    """
    for name in filter(values.get, _IMAGE_ONLY_OPTIONS):
        raise UsageError(f"{flag_prefix}{name} applies to images, not to video: omit it.")
    video_format = (values.get("format") or "").lower().lstrip(".")
    format_names = ", ".join(OUTPUT_FORMATS)
    if video_format and video_format not in OUTPUT_FORMATS:
        raise UsageError(f"a video's format must be one of {format_names}, got {video_format!r}.")
    if file_name and get_extension(file_name) not in OUTPUT_FORMATS:
        raise UsageError(
            f"a video's output file must end in one of {format_names}, got {file_name}."
        )
    if file_name and video_format not in ("", get_extension(file_name)):
        raise UsageError(
            f"{flag_prefix}format={video_format} conflicts with {file_name}: "
            f"omit {flag_prefix}format."
        )
    video_format = video_format or get_extension(file_name)
    # MP4 has no alpha, so its cutouts get the default background of JPEG's.
    frame_values = {**values, "format": "jpg" if video_format == "mp4" else "png"}
    frame_options = parse_output_options(frame_values, flag_prefix=flag_prefix)
    if not set(frame_options.kinds) <= set(OUTPUT_KINDS):
        raise UsageError(
            f"a video's output must be one or more of {','.join(OUTPUT_KINDS)}, "
            f"got {','.join(frame_options.kinds)!r}."
        )
    return VideoOptions(frame_options, video_format)
