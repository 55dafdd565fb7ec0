"""Streams the upright frames of a video, or of an animated GIF, WebP or PNG."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import Type as SideDataType
from jaxtyping import UInt8
from PIL import Image, ImageSequence

from saljax.video.formats import DEMUXERS
from saljax.video.truncation import is_truncated
from saljax_common.errors import PictureError
from saljax_common.imaging.decoding import get_exif_transpose

MAX_FRAME_PIXELS = 36_000_000
"""The limit on a frame's size, which admits 8K."""
_ANIMATION_SIGNATURE = re.compile(rb"GIF8[79]a|RIFF....WEBP|\x89PNG", re.DOTALL)
_DEFAULT_FRAME_MILLISECONDS = 100  # Browsers use it for an animation frame with no duration.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop the alpha.


@dataclasses.dataclass(frozen=True)
class Frame:
    """One decoded frame, which stays in its compact pixel format until it is read.

    Attributes:
        stored: The frame before rotation.
        pts: Its presentation time, in units of the clip's `time_base`.
        duration: Its duration in the same units, or 0 if it is unknown.
    """

    stored: av.VideoFrame
    pts: int
    duration: int


@dataclasses.dataclass(frozen=True)
class Clip:
    """An open video.

    Attributes:
        frames: The frames in presentation order. There is at least one.
        first_frame: The first of `frames`, whose size, orientation and color tags apply to all.
        time_base: The unit of the timestamps, in seconds.
        frame_rate: The nominal number of frames per second.
        frame_count: An estimate for the progress bar, or 0 if it is unknown.
        stored_aspect_ratio: The width of a pixel divided by its height, before rotation.
        is_animation: Whether the file is an animated image, which has no audio.
    """

    frames: Iterator[Frame]
    first_frame: av.VideoFrame
    time_base: Fraction
    frame_rate: Fraction
    frame_count: int
    stored_aspect_ratio: Fraction = Fraction(1)
    is_animation: bool = False

    @functools.cached_property
    def _orientation(self) -> tuple[bool, tuple[slice, ...]]:
        """Whether the display matrix swaps the axes, and the slices that then flip them."""
        side_data = self.first_frame.side_data.get(SideDataType.DISPLAYMATRIX)
        matrix = np.frombuffer(bytes(side_data), np.int32) if side_data else np.eye(3).ravel()
        a, b, c, d = matrix[[0, 1, 3, 4]].tolist()
        is_transposed = abs(b) > abs(a)
        signs = (b, c) if is_transposed else (d, a)
        return is_transposed, tuple(slice(None, None, -1 if sign < 0 else 1) for sign in signs)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the upright frames."""
        height, width = self.first_frame.height, self.first_frame.width
        return (width, height) if self._orientation[0] else (height, width)

    @property
    def pixel_aspect_ratio(self) -> Fraction:
        """The width of a pixel divided by its height, in the upright frames."""
        return self.stored_aspect_ratio ** (-1 if self._orientation[0] else 1)

    def read_pixels(
        self, frame: Frame, max_size: int | None = None
    ) -> UInt8[np.ndarray, "h w channels"]:
        """Converts a frame to an upright array. It is thread-safe for distinct frames.

        Args:
            frame: One of `frames`.
            max_size: The maximum height and width, or None for `shape`.

        Returns:
            uint8 RGB [h, w, 3], or RGBA [h, w, 4] if the frame has alpha.
        """
        scale = min(1, max_size / max(self.shape)) if max_size else 1
        pixels = frame.stored.to_ndarray(
            width=max(1, round(scale * self.first_frame.width)),
            height=max(1, round(scale * self.first_frame.height)),
            format="rgba" if any(c.is_alpha for c in frame.stored.format.components) else "rgb24",
            threads=1,
        )
        is_transposed, flips = self._orientation
        return np.ascontiguousarray((pixels.swapaxes(0, 1) if is_transposed else pixels)[flips])


@contextlib.contextmanager
def open_container(path: Path) -> Iterator[av.container.InputContainer]:
    """Opens `path` with one of `DEMUXERS`. FFmpeg gets an open file, and may open nothing else."""
    options = {"format_whitelist": ",".join(DEMUXERS), "protocol_whitelist": "none"}
    with contextlib.ExitStack() as stack:
        with translate_errors(path):
            file = stack.enter_context(path.open("rb"))
            container = stack.enter_context(av.open(file, "r", container_options=options))
        yield container


@contextlib.contextmanager
def open_clip(path: Path) -> Iterator[Clip]:
    """Opens a video or an animated image, whatever its extension, and decodes its first frame.

    Args:
        path: A regular file.

    Yields:
        The clip, whose frames can be read once.

    Raises:
        PictureError: If the file is unreadable, truncated or corrupt, has no video stream, or
            exceeds `MAX_FRAME_PIXELS`. Iterating over the frames may raise it too.
    """
    with contextlib.ExitStack() as stack:
        with translate_errors(path):
            with path.open("rb") as file:
                signature = file.read(12)
                if not signature or is_truncated(file):
                    raise PictureError(f"{path}: the video is truncated: copy or export it again.")
            if _ANIMATION_SIGNATURE.match(signature):
                clip = _read_animation(path, stack.enter_context(Image.open(path)))
            else:
                clip = _read_video(path, stack.enter_context(open_container(path)))
        yield clip


@contextlib.contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Converts the errors of reading the file `path` to `PictureError`."""
    try:
        yield
    except PictureError:
        raise
    except Exception as error:  # Decoders raise arbitrary exception types on a corrupt file.
        detail = str(getattr(error, "strerror", None) or error).lower()
        if isinstance(error, OSError) and error.strerror and not isinstance(error, av.FFmpegError):
            raise PictureError(f"{path}: {detail}.") from error
        raise PictureError(
            f"{path}: the file is truncated, corrupt or not in a supported video format ({detail})."
        ) from error


def get_clock_offset(stream: Any) -> int:
    """Returns the amount to subtract from the timestamps of `stream`, in its time base.

    The clock of an MPEG transport or program stream starts at an arbitrary value.
    """
    if stream.container.format.name not in ("mpegts", "mpeg"):
        return 0
    return round((stream.container.start_time or 0) / av.time_base / float(stream.time_base))


def _check_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise PictureError(
            f"{path}: {width} x {height} is too large: the limit for video is "
            f"{MAX_FRAME_PIXELS // 10**6} megapixels."
        )


def _peek_frame(path: Path, frames: Iterator[Frame]) -> tuple[Iterator[Frame], av.VideoFrame]:
    if not (first := next(frames, None)):
        raise PictureError(f"{path}: the video stream has no frames.")
    return itertools.chain([first], frames), first.stored


def _read_video(path: Path, container: av.container.InputContainer) -> Clip:
    cover_art = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
    if not streams:
        raise PictureError(f"{path}: the file has no video stream.")
    stream: Any = streams[0]
    if not (decoder := stream.cctx):
        raise PictureError(f"{path}: the video codec is not supported.")
    _check_frame_size(path, decoder.width, decoder.height)
    metadata = {name.lower(): value for name, value in stream.metadata.items()}
    if metadata.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    time_base, frame_rate, aspect_ratio = (
        Fraction(value.numerator, value.denominator) if value else Fraction(default)
        for value, default in (
            (stream.time_base, 1),
            (stream.guessed_rate or stream.average_rate, 25),
            (stream.sample_aspect_ratio, 1),
        )
    )
    frame_count = stream.frames or round(frame_rate * (container.duration or 0) / av.time_base)
    frames = _decode_frames(path, stream, decoder, max(1, round(1 / (frame_rate * time_base))))
    return Clip(*_peek_frame(path, frames), time_base, frame_rate, frame_count, aspect_ratio)


def _decode_frames(path: Path, stream: Any, decoder: Any, nominal_duration: int) -> Iterator[Frame]:
    previous, offset = None, get_clock_offset(stream)
    has_pts = stream.container.format.name != "avi"  # AVI stores only decoding times.
    with translate_errors(path):
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise PictureError(f"{path}: the video is truncated or corrupt.")
            for stored in decoder.decode(packet):
                pts = stored.pts if has_pts else stored.dts
                # An encoder requires increasing timestamps.
                if pts is None:
                    pts = previous.pts + nominal_duration if previous else 0
                else:
                    pts = max(pts - offset, previous.pts + 1) if previous else pts - offset
                yield (previous := Frame(stored, pts, stored.duration or nominal_duration))


def _read_animation(path: Path, image: Image.Image) -> Clip:
    _check_frame_size(path, *image.size)
    frames, frame_count = _decode_animation(path, image), getattr(image, "n_frames", 1)
    frame_rate = Fraction(1000, _DEFAULT_FRAME_MILLISECONDS)
    return Clip(
        *_peek_frame(path, frames), Fraction(1, 1000), frame_rate, frame_count, is_animation=True
    )


def _decode_animation(path: Path, image: Image.Image) -> Iterator[Frame]:
    pts, transpose = 0, get_exif_transpose(image)
    with translate_errors(path):
        for page in ImageSequence.Iterator(image):
            rgba = page.convert("RGBA")
            rgba = rgba if transpose is None else rgba.transpose(transpose)
            duration = round(page.info.get("duration", 0)) or _DEFAULT_FRAME_MILLISECONDS
            yield Frame(av.VideoFrame.from_ndarray(np.asarray(rgba), "rgba"), pts, duration)
            pts += duration
