"""The job of `saljax predict` for videos: the image pipeline, a temporal filter and an encoder."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from saljax.loading import ModelName, load
from saljax.prediction.job import PredictionReport
from saljax.prediction.outputs import OutputOptions
from saljax.registry import DEFAULT_MODEL
from saljax.rendering.style import BackgroundArgument, PairArgument
from saljax.video import formats
from saljax.video.formats import VideoOptions
from saljax.video.stabilization import MapStabilizer
from saljax_common import hashing, imaging
from saljax_common.errors import PictureError, UsageError
from saljax_common.imaging import DownscaledImage, provenance
from saljax_common.inference.model import Model, Saliency
from saljax_common.runtime import files, progress
from saljax_common.runtime.parallel import map_with_prefetch

if TYPE_CHECKING:
    from saljax.video.decoding import Clip, Frame

MAX_WORKING_SIZE = 640
"""Frames are downscaled to this size for the model."""
_RENDERING_THREAD_COUNT = 2

Outputs = dict[str, Path]
"""The file to write for each output kind."""


def predict_video(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    model: Model | ModelName = DEFAULT_MODEL,
    *,
    output: str = "map",
    background: BackgroundArgument = None,
    threshold: float | None = None,
    keep: PairArgument = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
) -> None:
    """Writes a video of a clip's maps, masks, cutouts or overlays. It needs the `video` extra.

    Args:
        source: A video file, or an animated GIF, WebP or PNG.
        target: The file to write atomically. It ends in `.mp4`, `.webm` or `.mov`.
        model: A model, or an argument of `load`.
        output: "map", "mask", "cutout" or "overlay".
        background: A cutout's background, as in `cutout`. None is transparent, or white in MP4.
        threshold: The minimum map value of an object pixel, as in `mask` and `cutout`.
        keep: Selects one object in each scene's first frame, and follows it: `"largest"`, or the
            object at the pixel `(x, y)`.
        overwrite: Whether to replace a file that is not an unmodified output of this source.
        batch_size: The number of frames in a device batch. Defaults to a size for the devices.
        workers: The number of threads for host work. Defaults to the usable cores.

    Raises:
        UsageError: If an option is invalid, PyAV is missing, or `target` is not replaceable.
        PictureError: If `source` is unreadable, truncated or corrupt, or has no video stream.
        OSError: If `target` cannot be written.
    """
    values = {"output": output, "background": background, "threshold": threshold, "keep": keep}
    options = formats.parse_video_options(values, os.fspath(target), flag_prefix="")
    source_path = files.to_local_path(source)
    write_outputs(
        lambda: model if isinstance(model, Model) else load(model),
        assign_output_paths([source_path], files.to_local_path(target), options, is_file=True),
        options,
        overwrite=overwrite,
        batch_size=batch_size,
        workers=workers,
    )


def assign_output_paths(
    sources: Sequence[Path], target: Path, options: VideoOptions, is_file: bool
) -> dict[Path, Outputs]:
    """Names the outputs of some videos.

    Args:
        sources: The video files.
        target: The only output file, or the directory of the outputs.
        options: The output options.
        is_file: Whether `target` is the output file.

    Returns:
        Each source's outputs. In a directory, they are named by the source's stem, or by its file
        name if that would collide with an input or with another output.

    Raises:
        UsageError: If a source is not a file, or an output would replace an input or an output.
    """
    kinds, sources = options.frame_options.kinds, list(dict.fromkeys(sources))
    if is_file and len(sources) * len(kinds) > 1:
        raise UsageError("an output file takes one output kind and one video: use --output_dir.")
    for source in sources:
        if source.is_dir() or source.name == "-" or files.is_stream(source):
            raise UsageError(f"a video must be a regular file, got {source}: name each video.")
    if not is_file and target.exists() and not target.is_dir():
        raise UsageError(f"{target} is a file: --output_dir must be a directory.")
    for get_name in (lambda path: path.stem, lambda path: path.name):
        outputs = {
            source: {
                kind: target if is_file else target / (get_name(source) + options.get_suffix(kind))
                for kind in kinds
            }
            for source in sources
        }
        targets = [path for paths in outputs.values() for path in paths.values()]
        paths = [*{*map(os.path.realpath, sources)}, *map(os.path.realpath, targets)]
        ((path, count),) = collections.Counter(map(str.casefold, paths)).most_common(1)
        if count == 1:
            return outputs
    raise UsageError(f"{path} is both an output, and an input or another output: rename one.")


def write_outputs(
    load_model: Callable[[], Model],
    outputs: dict[Path, Outputs],
    options: VideoOptions,
    *,
    resume: bool = False,
    overwrite: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
) -> PredictionReport:
    """Writes the outputs of some videos, each of them atomically.

    Args:
        load_model: Returns the model. It is slow, so it is called once a video has been opened.
        outputs: The result of `assign_output_paths`.
        options: The output options.
        resume: Whether to keep outputs that have the same input content, model and settings.
        overwrite: Whether to replace the files that `provenance.find_conflict` reports.
        batch_size: The number of frames in a device batch. None selects it for the devices.
        workers: The number of threads for host work. None means the usable core count.

    Returns:
        The job's outcome. If one of several videos fails, it is listed there.

    Raises:
        UsageError: If PyAV is missing, or an output is not replaceable.
        PictureError: If the only video cannot be decoded.
        OSError: If an output cannot be written.
    """
    if not importlib.util.find_spec("av"):
        raise UsageError("Video needs PyAV: pip install 'saljax[video]'")
    from saljax.video import decoding, encoding

    load_model, report = functools.cache(load_model), PredictionReport()

    def write_output(source: Path, source_digest: str, kind: str, target: Path) -> bool:
        """Writes one output, and returns whether it did, rather than keep a finished one."""
        with decoding.open_clip(source) as clip:
            model, frame_options = load_model(), options.frame_options
            digest = hashing.hash_values(source_digest, frame_options.hash_settings(kind, model))
            metadata = provenance.Provenance(digest, True, source_digest)
            if resume and provenance.read_provenance(target) == metadata:
                return False
            provenance.check_replaceable([target], source_digest, overwrite)
            files.remove_stale_temporary_files(target.parent)
            frames = render_frames(clip, model, frame_options, kind, batch_size, workers)
            with contextlib.closing(frames), files.replace_atomically(target) as path:
                tracked = progress.track_progress(frames, clip.frame_count, source.name)
                video_format = options.get_format(kind)
                encoding.write_video(path, video_format, source, clip, tracked, metadata.text)
                provenance.sign_file(path)
        return True

    for source, targets in outputs.items():
        try:
            source_digest = provenance.hash_source(source)
            provenance.check_replaceable(targets.values(), source_digest, overwrite or resume)
            is_written = [write_output(source, source_digest, *item) for item in targets.items()]
        except PictureError as error:
            if len(outputs) == 1:
                raise
            report.add_failure(str(error))
        else:
            report.written_count += any(is_written)
            report.skipped_count += not any(is_written)
    return report


def render_frames(
    clip: "Clip",
    model: Model,
    options: OutputOptions,
    kind: str,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Generator[tuple["Frame", Image.Image]]:
    """Renders the outputs of a clip's frames, with a bounded number of frames in flight.

    Args:
        clip: The open clip, whose frames are consumed.
        model: The model.
        options: The options of each frame.
        kind: The output kind.
        batch_size: The number of frames in a device batch.
        workers: The number of threads for host work.

    Yields:
        Each frame in order, and its output in mode L, RGB or RGBA.

    Raises:
        PictureError: If a frame cannot be decoded.
    """
    stabilizer = MapStabilizer(options.style, clip.shape)
    options = dataclasses.replace(options, style=dataclasses.replace(options.style, keep=None))

    def decode_frame(frame: "Frame") -> DownscaledImage:
        return imaging.read_downscaled(clip.read_pixels(frame, MAX_WORKING_SIZE))

    def filter_result(
        frame: "Frame", result: tuple[DownscaledImage, Saliency] | PictureError
    ) -> tuple["Frame", DownscaledImage, Saliency]:
        if isinstance(result, PictureError):
            raise result
        image, saliency = result
        seconds = float(frame.pts * clip.time_base)
        return frame, image, stabilizer.filter_map(image.rgb, saliency, seconds)

    def render_frame(
        item: tuple["Frame", DownscaledImage, Saliency],
    ) -> tuple["Frame", Image.Image]:
        frame, image, saliency = item
        pixels = image.source if kind in ("map", "mask") else clip.read_pixels(frame)
        image = dataclasses.replace(image, shape=clip.shape, source=pixels)
        # Crop refinement is skipped, because it would predict each frame independently again.
        return frame, options.render_output(kind, image, saliency, None)[0]

    results = model.run_pipeline(
        clip.frames, decode_frame, lambda _, *result: result, batch_size, workers
    )
    with contextlib.closing(results), ThreadPoolExecutor(_RENDERING_THREAD_COUNT) as executor:
        items = (filter_result(*result) for result in results)
        yield from map_with_prefetch(executor, render_frame, items, _RENDERING_THREAD_COUNT)
