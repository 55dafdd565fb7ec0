"""Encodes output frames with their source's timestamps, and interleaves the source's audio."""

import contextlib
import heapq
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from saljax.video import decoding
from saljax.video.decoding import Clip, Frame

_H264_OPTIONS = {"preset": "superfast", "crf": "17", "bf": "0"}
_VP9_OPTIONS = {"deadline": "realtime", "cpu-used": "6", "crf": "20", "b": "0", "row-mt": "1"}
_PRORES_OPTIONS = {"profile": "4444", "alpha_bits": "8"}
_COPIED_AUDIO_CODECS = {
    "mp4": ("aac", "mp3", "mp3float", "ac3", "eac3", "alac"),
    "mov": ("aac", "mp3", "mp3float", "ac3", "eac3", "alac", "pcm_s16le", "pcm_s24le"),
    "webm": ("opus", "vorbis"),
}
_AUDIO_SAMPLE_RATE = 48_000
_RGB_MATRIX = 0  # The `colorspace` of a frame that is not YUV.


def write_video(
    path: Path,
    video_format: str,
    source: Path,
    clip: Clip,
    outputs: Iterable[tuple[Frame, Image.Image]],
    comment: str,
) -> None:
    """Encodes a video, reading one frame at a time.

    Args:
        path: The file to create.
        video_format: One of `OUTPUT_FORMATS`.
        source: The file of `clip`, from which the audio is copied.
        clip: The source's properties.
        outputs: Each frame of `clip`, and its output in mode L, RGB or RGBA.
        comment: The text to store in the container's metadata.

    Raises:
        PictureError: If `source` is corrupt.
        OSError: If `path` cannot be written.
    """
    outputs = iter(outputs)
    first_output = next(outputs)
    options = {"write_crc32": "0"} if video_format == "webm" else {}  # `comment` is patched later.
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("wb"))
        container = stack.enter_context(av.open(file, "w", video_format, container_options=options))
        container.metadata["comment"] = comment
        stream = _add_video_stream(container, video_format, clip, first_output[1].mode)
        packet_sources = [_encode_frames(stream, clip, itertools.chain([first_output], outputs))]
        if not clip.is_animation:
            # A second demuxer reads the audio, which then need not pass through the pipeline.
            audio_source = stack.enter_context(decoding.open_container(source))
            packet_sources.append(_add_audio_streams(container, video_format, source, audio_source))
        for packet in heapq.merge(*packet_sources, key=_get_packet_seconds):
            container.mux(packet)


def _get_packet_seconds(packet: Any) -> float:
    return float(packet.pts * packet.time_base)


def _add_video_stream(container: Any, video_format: str, clip: Clip, mode: str) -> Any:
    height, width = clip.shape
    if video_format == "webm":
        codec, options = "libvpx-vp9", _VP9_OPTIONS
        pixel_format = "yuva420p" if mode == "RGBA" else "yuv420p"
    elif mode == "RGBA":
        codec, options, pixel_format = "prores_ks", _PRORES_OPTIONS, "yuva444p10le"
    else:
        codec, options = "libx264", _H264_OPTIONS
        pixel_format = (
            "yuv444p" if width % 2 or height % 2 else "yuv420p"
        )  # 4:2:0 needs even sizes.
    stream = container.add_stream(codec, clip.frame_rate, dict(options), time_base=clip.time_base)
    context, tags = stream.cctx, clip.first_frame
    context.width, context.height, context.pix_fmt = width, height, pixel_format
    context.sample_aspect_ratio = clip.pixel_aspect_ratio
    context.color_range = ColorRange.MPEG
    is_rgb = clip.is_animation or tags.colorspace == _RGB_MATRIX
    context.colorspace = Colorspace.ITU601 if is_rgb else tags.colorspace
    if mode != "L":
        context.color_primaries, context.color_trc = tags.color_primaries, tags.color_trc
    return stream


def _encode_frames(
    stream: Any, clip: Clip, outputs: Iterable[tuple[Frame, Image.Image]]
) -> Iterator[av.Packet]:
    context, reformatter = stream.cctx, VideoReformatter()
    durations: dict[int, int] = {}

    def encode_frame(frame: av.VideoFrame | None) -> Iterator[av.Packet]:
        for packet in stream.encode(frame):
            packet.duration = durations.pop(packet.pts, 0)  # Encoders assume a constant rate.
            yield packet

    for source_frame, image in outputs:
        pixel_format = {"L": "gray", "RGB": "rgb24", "RGBA": "rgba"}[image.mode]
        frame = reformatter.reformat(
            av.VideoFrame.from_ndarray(np.asarray(image), pixel_format),
            format=context.pix_fmt,
            dst_colorspace=context.colorspace,
            src_color_range=ColorRange.JPEG,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        frame.pts, frame.time_base = source_frame.pts, clip.time_base
        durations[frame.pts] = source_frame.duration
        yield from encode_frame(frame)
    yield from encode_frame(None)


def _add_audio_streams(
    container: Any, video_format: str, path: Path, source: Any
) -> Iterator[av.Packet]:
    """Adds a stream for each decodable audio track of `source`, and returns their packets.

    A track is copied if `video_format` supports its codec, and is otherwise transcoded.
    """
    copies, encoders = {}, {}
    tracks = [track for track in source.streams.audio if track.cctx]
    for track in tracks:
        if track.cctx.name in _COPIED_AUDIO_CODECS[video_format]:
            copies[track.index] = container.add_stream_from_template(track)
        else:
            codec = "libopus" if video_format == "webm" else "aac"
            layout = "mono" if track.cctx.channels == 1 else "stereo"
            encoders[track.index] = container.add_stream(codec, _AUDIO_SAMPLE_RATE, layout=layout)

    def generate_packets() -> Iterator[av.Packet]:
        with decoding.translate_errors(path):
            for packet in source.demux(tracks) if tracks else ():
                if packet.pts is not None:
                    packet.pts = packet.dts = packet.pts - decoding.get_clock_offset(packet.stream)
                if encoder := encoders.get(packet.stream.index):
                    for frame in packet.decode():
                        yield from encoder.encode(frame)
                elif packet.pts is not None:
                    packet.stream = copies[packet.stream.index]
                    yield packet
            for encoder in encoders.values():
                yield from encoder.encode(None)

    return generate_packets()
