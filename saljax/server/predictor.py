"""Schedules the steps of `saljax predict` for concurrent requests."""

import asyncio
import io
import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

# JAX and the matting code import these lazily, which can deadlock on two threads.
import scipy.linalg
import scipy.ndimage  # noqa: F401
from PIL import Image

from saljax.prediction.options import parse_output_options
from saljax.prediction.outputs import OUTPUT_KINDS, OutputOptions
from saljax.server.batching import StageBatcher
from saljax_common import imaging
from saljax_common.imaging import DownscaledImage, provenance
from saljax_common.inference.model import HostStage, Model, Stage, State, check_batch_options
from saljax_common.runtime.machine import count_usable_cores

_THREADS_PER_CORE = 2  # With spare threads, a few large images do not block the small ones.
_WARM_UP_OPTIONS: tuple[dict[str, Any], ...] = (
    {"output": list(OUTPUT_KINDS)},
    {"output": "cutout", "threshold": 0.5, "background": "blur", "keep": "largest"},
    {"output": "cutout", "box": "60,40,260,200"},
)


class Prediction(NamedTuple):
    """Holds the outputs for one image.

    Attributes:
        options: The parsed options.
        contents: The content of each output file, by kind.
        shape: The height and width of the upright input.
        has_object: Whether every output contains an object.
    """

    options: OutputOptions
    contents: dict[str, bytes]
    shape: tuple[int, int]
    has_object: bool


class Predictor:
    """Runs each request's host steps on thread pools, and its device stages in shared batches."""

    def __init__(self, model: Model, batch_size: int | None, workers: int | None) -> None:
        """Creates a predictor.

        Args:
            model: The model.
            batch_size: The maximum number of images in a device batch, or None for the default.
            workers: The number of threads in each pool, or None for twice the usable cores.

        Raises:
            UsageError: If `batch_size` or `workers` is less than 1.
        """
        check_batch_options(batch_size, workers)
        self._model = model
        self._batchers = {
            index: _create_batcher(stage, batch_size)
            for index, stage in enumerate(model.stages)
            if not isinstance(stage, HostStage)
        }
        thread_count = workers or _THREADS_PER_CORE * count_usable_cores()
        self._host_executor = ThreadPoolExecutor(thread_count, "saljax-host")
        self._encoding_executor = ThreadPoolExecutor(thread_count, "saljax-encoding")
        # Outputs that run further networks are slow, and must not delay maps and masks.
        self._matting_executor = ThreadPoolExecutor(thread_count, "saljax-matting")

    def warm_up(self) -> None:
        """Compiles the stages at every batch size, and the networks and kernels of the outputs."""
        image = imaging.read_downscaled(_make_warm_up_file())
        state: State = {"rgb": image.rgb}
        for index, stage in enumerate(self._model.stages):
            for size in self._batchers[index].batch_sizes if index in self._batchers else [1]:
                entries = stage([state] * size, size)[0]
            state.update(entries)
        # The disc is the object, even if the model does not detect it.
        state["saliency"] = (image.rgb[..., 0] > 190).astype(np.float32)
        for values in _WARM_UP_OPTIONS:
            self._encode_outputs(image, state, values)

    async def predict_outputs(self, content: bytes, values: Mapping[str, Any]) -> Prediction:
        """Predicts one image. Canceling the call skips the steps that have not started.

        Args:
            content: The image file's content.
            values: The output options, as `parse_output_options` takes them.

        Returns:
            The files that `saljax predict` writes.

        Raises:
            UsageError: If an option is invalid.
            PictureError: If `content` cannot be decoded, or an output exceeds a size limit.
        """
        # Uploaded options are decoded in the last step, so that queued requests hold no pixels.
        options = _parse_options({k: v for k, v in values.items() if not isinstance(v, bytes)})
        run = asyncio.get_running_loop().run_in_executor
        image, state = await run(self._host_executor, self._decode_image, content)
        for index, stage in enumerate(self._model.stages):
            if batcher := self._batchers.get(index):
                state.update(await asyncio.wrap_future(batcher.submit_state(state)))
            elif index >= min(self._batchers, default=index + 1):
                state.update(*await run(self._host_executor, stage, [state], 1))
        is_slow = options.needs_model or "hints" in values
        executor = self._matting_executor if is_slow else self._encoding_executor
        return await run(executor, self._encode_outputs, image, state, values)

    def _decode_image(self, content: bytes) -> tuple[DownscaledImage, State]:
        """Decodes `content`, and runs the host stages that precede the first device stage."""
        image = imaging.read_downscaled(content)
        state: State = {"rgb": image.read_input_pixels(self._model.input_size)}
        for stage in itertools.islice(self._model.stages, min(self._batchers, default=None)):
            state.update(*stage([state], 1))
        return image, state

    def _encode_outputs(
        self, image: DownscaledImage, state: State, values: Mapping[str, Any]
    ) -> Prediction:
        options, saliency = _parse_options(values), image.correct_map(state["saliency"])
        source_digest = provenance.hash_source(image.source)
        contents, has_object = {}, True
        for kind in options.kinds:
            contents[kind], kind_has_object = options.encode_output(
                kind, image, saliency, self._model, source_digest
            )
            has_object &= kind_has_object
        return Prediction(options, contents, image.shape, has_object)


def _create_batcher(stage: Stage, batch_size: int | None) -> StageBatcher:
    """Creates a batcher with at least two threads, so that one call's idle time overlaps another.

    On a CPU, concurrent calls with one image each are faster than a batch. They also run the same
    executable as a single image does, so their rounding does not depend on the load.
    """
    from saljax_common.inference.devices import has_accelerator

    if has_accelerator():
        return StageBatcher(stage, batch_size or stage.batch_size, 2)
    return StageBatcher(stage, batch_size or 1, max(2, count_usable_cores() // 2))


def _parse_options(values: Mapping[str, Any]) -> OutputOptions:
    return parse_output_options(values, allow_paths=False, flag_prefix="")


def _make_warm_up_file() -> bytes:
    """Returns a 320 x 240 JPEG of a red disc on a gray gradient."""
    y, x = np.mgrid[:240, :320]
    is_disc = np.hypot(y - 120, x - 160) < 70
    rgb = np.where(is_disc[..., None], (220, 40, 30), 100 + y[..., None] // 4).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG")
    return buffer.getvalue()
