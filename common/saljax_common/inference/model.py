"""A saliency model as a sequence of stages."""

import dataclasses
import functools
import io
import itertools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Protocol, Self, TypedDict, runtime_checkable

import numpy as np
from jaxtyping import Float, UInt8

from saljax_common import imaging
from saljax_common.errors import PictureError, UsageError
from saljax_common.imaging import DownscaledImage, ImageSource
from saljax_common.inference.processes import create_process_executor
from saljax_common.runtime.machine import count_usable_cores
from saljax_common.runtime.pipeline import PipelineStep, run_pipeline
from saljax_common.runtime.workers import (
    MIN_PROCESS_JOB_SIZE,
    ProcessExecutor,
    choose_process_count,
)

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

MAX_BATCH_SIZE_FACTOR = 8
_MIN_CORES_FOR_PROCESSES = 4

Saliency = Float[np.ndarray, "h w"]

Panel = tuple[str, np.ndarray]
"""A title and a uint8 RGB image or a map in [0, 1], which `explain` draws."""
State = dict[str, Any]
"""One image's arrays, by key. It starts as a `DecodedState`, and each stage adds entries.

A stage's function declares the entries that it reads and those that it adds as typed dicts.
"""
QUANTIZE_OUTPUT = "quantize_output"
"""A state key that, if true, lets the last stage apply `imaging.quantize_map` to "saliency"."""


class DecodedState(TypedDict):
    """Declares the input of the first stage.

    Attributes:
        rgb: The downscaled image, as uint8 [h, w, 3].
    """

    rgb: UInt8[np.ndarray, "h w 3"]


class PredictedState(TypedDict):
    """Declares the output of the last stage.

    Attributes:
        saliency: The float32 map [h, w] in [0, 1] at any resolution, where 1 is salient.
    """

    saliency: Saliency


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """Holds the options with which a stored model is loaded.

    Attributes:
        size: The network's input size in pixels, or None for the stored value.
        mssf: Whether to apply multi-scale superpixel fusion, or None for the stored value.
        precision: "auto", "float32" or "bfloat16".
        intermediates: Whether the stages also output the intermediate maps that `explain` draws.
    """

    size: int | None = None
    mssf: bool | None = None
    precision: str = "auto"
    intermediates: bool = False


class Stage(Protocol):
    """Computes one step of a model. A stage is picklable and has no mutable state."""

    @property
    def batch_size(self) -> int:
        """The default number of images in a batch."""

    def __call__(self, states: Sequence[State], batch_size: int) -> list[State]:
        """Returns the new entries for each of `states`, of which there are at most `batch_size`."""


@runtime_checkable
class PureStage(Stage, Protocol):
    """Holds a model's params, and exposes its network as a pure function.

    Attributes:
        stored_params: The params, in the dtypes that the network computes with.
    """

    stored_params: Any

    def get_params(self) -> Any:
        """Returns the params as nested dicts of float32 JAX arrays."""

    def apply(self, params: Any, images: Any, prior: Any) -> Any:
        """Returns the maps that `Model.apply` specifies for `params`, `images` and `prior`."""

    def with_params(self, params: Any) -> Self:
        """Returns a copy of this stage with `params`."""

    def hash_params(self) -> str:
        """Returns a digest of the values in `stored_params`."""

    def derive_stages(self, build: Callable[[Any], tuple[Stage, ...]]) -> tuple[Stage, ...]:
        """Returns `build(self.stored_params)`, which is cached for the lifetime of this stage."""


@dataclasses.dataclass(frozen=True)
class HostStage:
    """Runs a function on the host, one image at a time.

    Attributes:
        function: Maps a state to its new entries.
        batch_size: The default number of images in a batch.
    """

    function: Callable[[Any], Mapping[str, Any]]
    batch_size: int = 1

    def __call__(self, states: Sequence[State], batch_size: int) -> list[State]:
        """Returns the new entries for each of `states`. `batch_size` is ignored."""
        return [{**self.function(state)} for state in states]


@dataclasses.dataclass(frozen=True)
class Model:
    """Predicts saliency maps. A model is thread-safe and picklable.

    Attributes:
        name: The model's name in tables and messages.
        stages: The stages, in execution order.
        fingerprint: Identifies the params, settings and code. Empty if they are unknown.
        make_refinement_stages: Maps the network's params to the stages of crop refinement. None if
            the model does not support crop refinement.
    """

    name: str
    stages: tuple[Stage, ...] = dataclasses.field(repr=False)
    fingerprint: str = dataclasses.field(default="", repr=False)
    make_refinement_stages: Callable[[Any], tuple[Stage, ...]] | None = dataclasses.field(
        default=None, repr=False
    )

    @classmethod
    def from_function(
        cls, function: Callable[[np.ndarray], Any], name: str | None = None, version: str = ""
    ) -> Self:
        """Creates a model from a function that maps an image to its saliency map.

        Args:
            function: Maps uint8 RGB [h, w, 3], downscaled if it is large, to a map of any size:
                floats in [0, 1], bool or uint8. It must be thread-safe.
            name: The model's name in tables. Defaults to the function's name.
            version: If set, an evaluation reuses cached metrics of the same name and version.

        Returns:
            A model that runs on the host and has no params.

        Raises:
            UsageError: If `function` is not callable.

        >>> import saljax
        >>> redness = saljax.Model.from_function(lambda rgb: rgb[..., 0] / 255, "redness")
        >>> redness("cat.jpg").shape
        (300, 451)
        """
        if not callable(function):
            raise UsageError(f"function must be callable on an image, got {function!r}.")
        name = name or str(getattr(function, "__name__", type(function).__name__))
        stage = HostStage(functools.partial(_run_map_function, function))
        return cls(name, (stage,), version and f"function {name} {version}")

    def __call__(self, image: ImageSource) -> Saliency:
        """Predicts the saliency map of one image.

        Args:
            image: A path, a PIL image or an array.

        Returns:
            The float32 map [H, W] in [0, 1] at the image's size, where 1 is salient.

        Raises:
            PictureError: If `image` cannot be decoded.
            UsageError: If `image` is a JAX tracer. Use `apply` under JAX transformations.
        """
        downscaled = _read_image(image)
        return _upscale_map(image, downscaled, self.compute_corrected_state(downscaled)["saliency"])

    @property
    def network(self) -> PureStage:
        """The stage that holds the params, and that `apply` runs.

        Raises:
            UsageError: If the model has no network.
        """
        for stage in self.stages:
            if isinstance(stage, PureStage):
                return stage
        raise UsageError(
            f"{self.name} runs only on the host, and has no params or pure function: "
            "call the model on an image."
        )

    @property
    def params(self) -> Any:
        """The params that `apply` takes, as nested dicts of float32 JAX arrays.

        Raises:
            UsageError: If the model has no network.
        """
        return self.network.get_params()

    def apply(
        self,
        params: Any,
        images: "Float[ArrayLike, '*batch h w 3']",
        prior: "Float[ArrayLike, '*batch y x'] | None" = None,
    ) -> "Float[Array, '*batch h w']":
        """Predicts the maps of a batch, as a pure function for `jit`, `vmap`, `pmap` and `grad`.

        The maps equal `model(image)` up to rounding, unless later stages follow the network (MSSF,
        or BSFE's Ncut and FE-SAEs). Those stages are skipped, with a warning.

        Args:
            params: `model.params`, or other params of the same shapes.
            images: RGB [*batch, h, w, 3] of any height and width: floats in [0, 1], or uint8.
            prior: For a network that takes one, each image's prior map [*batch, y, x], such as its
                RBD map.

        Returns:
            Float32 maps [*batch, h, w] in [0, 1], where 1 is salient.

        Raises:
            UsageError: If the model has no network, or an argument is invalid.

        >>> import jax, jax.numpy as jnp, saljax
        >>> model = saljax.load()
        >>> jax.eval_shape(model.apply, model.params, jnp.zeros((2, 120, 160, 3))).shape
        (2, 120, 160)
        """
        if self.network is not self.stages[-1]:
            warnings.warn(
                f"{self.name} has postprocessing stages, but `apply` stops after its network, so "
                "its maps differ from model(image).",
                stacklevel=2,
            )
        return self.network.apply(params, images, prior)

    def with_params(self, params: Any) -> Self:
        """Returns a copy of this model with other params, such as those of a custom training loop.

        Args:
            params: Nested dicts of arrays, with the same paths and shapes as `model.params`.

        Raises:
            UsageError: If the model has no network, or the paths or shapes differ.
        """
        network = self.network.with_params(params)
        stages = tuple(network if stage is self.network else stage for stage in self.stages)
        fingerprint = self.fingerprint and f"{self.fingerprint} {network.hash_params()}"
        return dataclasses.replace(self, stages=stages, fingerprint=fingerprint)

    def map(
        self,
        sources: Iterable[ImageSource],
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> Iterator[Saliency]:
        """Predicts the maps of many images lazily, in batches.

        Args:
            sources: Paths, PIL images or arrays. The iterable may be infinite.
            batch_size: The number of images in a device batch. Defaults to a size for the devices.
            workers: The number of threads for host work, or of processes for many paths if
                `choose_process_count` selects them. Defaults to the usable cores.

        Returns:
            An iterator over the maps, in order: float32 [H, W] in [0, 1], where 1 is salient.

        Raises:
            UsageError: If `sources` is a single image, or `batch_size` or `workers` is less than 1.
            PictureError: When the iterator reaches an image that cannot be decoded.
        """
        is_single_array = isinstance(sources, np.ndarray) and sources.ndim < 4
        if (
            is_single_array
            or isinstance(sources, str | bytes | io.IOBase)
            or not isinstance(sources, Iterable)
        ):
            raise UsageError(
                f"sources must be an iterable of images, got one {type(sources).__name__}: pass a "
                "list, or call the model on a single image."
            )
        return _raise_errors(self._map_sources(sources, batch_size, workers))

    def _map_sources(
        self, sources: Iterable[ImageSource], batch_size: int | None, workers: int | None
    ) -> Iterator[tuple[ImageSource, Saliency | PictureError]]:
        """Predicts on threads until `sources` is known to be a long sequence of paths."""
        predict_maps = functools.partial(
            self.run_pipeline,
            decode=_read_image,
            encode=_upscale_map,
            batch_size=batch_size,
            workers=workers,
            encodes_in_process=True,  # Hundreds of full-resolution maps would be in transit.
        )
        image_count, sources = operator.length_hint(sources), iter(sources)
        first_sources = list(itertools.islice(sources, 1))
        sources = itertools.chain(first_sources, sources)
        process_count = 0
        if any(isinstance(source, str | os.PathLike) for source in first_sources):
            process_count = self.choose_process_count(image_count or sys.maxsize, workers)
        if not process_count:
            yield from predict_maps(sources)
            return
        if not image_count:
            size = self.choose_batch_size(sys.maxsize, batch_size)
            yield from predict_maps(
                itertools.islice(sources, size * -(-MIN_PROCESS_JOB_SIZE // size))
            )
        with create_process_executor(process_count) as executor:  # Starts at its first task.
            yield from predict_maps(sources, executor=executor)

    def choose_process_count(self, image_count: int, workers: int | None = None) -> int:
        """Chooses the number of worker processes that decode and encode a job's images.

        Args:
            image_count: The number of images in the job.
            workers: The requested number of workers. Defaults to the usable cores.

        Returns:
            `workers.choose_process_count`, or 0 where threads are as fast: with fewer than four
            cores, and if a network runs on the CPU and therefore occupies the cores.
        """
        if count_usable_cores() < _MIN_CORES_FOR_PROCESSES:
            return 0
        if not all(isinstance(stage, HostStage) for stage in self.stages):
            import jax

            if jax.default_backend() == "cpu":
                return 0
        return choose_process_count(image_count, workers)

    @property
    def input_size(self) -> int:
        """The largest input size of the stages in pixels, or 0 if none declares one."""
        return max((getattr(stage, "input_size", 0) for stage in self.stages), default=0)

    @property
    def can_quantize_output(self) -> bool:
        """Whether `QUANTIZE_OUTPUT` is valid: the last stage is the only one on the devices."""
        is_on_host = [isinstance(stage, HostStage) for stage in self.stages]
        return all(is_on_host[:-1]) and not is_on_host[-1]

    def choose_batch_size(self, image_count: int, requested_size: int | None = None) -> int:
        """Chooses the batch size for a job.

        Args:
            image_count: The number of images in the job.
            requested_size: The user's batch size, or None for the stages' default.

        Returns:
            `requested_size`, capped at the larger of `image_count` and the default, and at
            `MAX_BATCH_SIZE_FACTOR` times the default. Without a request, the default, or 1 if
            at least half of that batch would be padding.
        """
        default_size = max(stage.batch_size for stage in self.stages)
        if requested_size:
            max_size = MAX_BATCH_SIZE_FACTOR * default_size
            return min(requested_size, max(image_count, default_size), max_size)
        return default_size if 2 * image_count > default_size else 1

    def compute_state(self, rgb: np.ndarray) -> State:
        """Runs the stages on one decoded image.

        Args:
            rgb: The image, as uint8 [h, w, 3].

        Returns:
            "rgb" and every entry that the stages added.
        """
        state = {"rgb": rgb}
        for stage in self.stages:
            state.update(*stage([state], 1))
        return state

    def compute_corrected_state(self, image: DownscaledImage) -> State:
        """Returns `compute_state` of `image`, with `image.correct_map` applied to "saliency"."""
        state = self.compute_state(image.read_input_pixels(self.input_size))
        return state | {"saliency": image.correct_map(state["saliency"])}

    def run_pipeline[Item, Result](
        self,
        items: Iterable[Item],
        decode: Callable[[Item], DownscaledImage],
        encode: Callable[[Item, DownscaledImage, Saliency], Result],
        batch_size: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        *,
        quantize: bool = False,
        encodes_in_process: bool = False,
    ) -> Generator[tuple[Item, Result | PictureError], None, None]:
        """Overlaps decoding, the stages and encoding, with a bounded number of images in flight.

        Args:
            items: One item for each image.
            decode: Loads an item's image.
            encode: Makes an item's result from its image and its map, which is float32 in [0, 1]
                at the model's resolution, where 1 is salient.
            batch_size: The number of images in a device batch.
            workers: The number of threads for host work. Defaults to the usable cores.
            executor: Runs `decode`, the host stages and `encode` instead of those threads. With
                worker processes, the image that `encode` receives may have an empty `rgb`.
            quantize: Whether the devices may round the maps to 8 bits, which are faster to copy.
            encodes_in_process: Whether `encode` runs on threads even if there is an `executor`.

        Yields:
            Each item in order, with its result or the `PictureError` that it raised.

        Raises:
            UsageError: If `batch_size` or `workers` is less than 1.
        """
        check_batch_options(batch_size, workers)
        items = iter(items)
        first_items = list(itertools.islice(items, self.choose_batch_size(sys.maxsize, batch_size)))
        keeps_pixels = not isinstance(executor, ProcessExecutor)
        quantize = quantize and self.can_quantize_output
        steps = [
            PipelineStep(
                functools.partial(_decode_item, decode, self.input_size, keeps_pixels, quantize)
            ),
            *self.create_steps(self.choose_batch_size(len(first_items), batch_size)),
            PipelineStep(
                functools.partial(_encode_item, encode),
                ["decoded", "saliency", "needs_correction", QUANTIZE_OUTPUT],
                stays_in_process=encodes_in_process,
            ),
        ]
        yield from run_pipeline(itertools.chain(first_items, items), steps, workers, executor)

    def create_steps(self, batch_size: int) -> list[PipelineStep]:
        """Converts the stages to pipeline steps.

        Args:
            batch_size: The number of images in a device batch.

        Returns:
            One step for each stage. Together they read "rgb" and add "saliency".
        """
        return [
            PipelineStep(stage.function)
            if isinstance(stage, HostStage)
            else PipelineStep(
                functools.partial(stage, batch_size=batch_size),
                getattr(stage, "inputs", None),
                batch_size,
            )
            for stage in self.stages
        ]


def check_batch_options(batch_size: int | None, workers: int | None) -> None:
    """Validates the options that every batch job takes.

    Args:
        batch_size: The requested batch size, or None for the default.
        workers: The requested number of workers, or None for the default.

    Raises:
        UsageError: If either is less than 1.
    """
    for name, value in (("batch_size", batch_size), ("workers", workers)):
        if value is not None and value < 1:
            raise UsageError(f"{name} must be at least 1, got {value}.")


def _decode_item(
    decode: Callable[[Any], DownscaledImage],
    input_size: int,
    keeps_pixels: bool,
    quantize: bool,
    state: State,
) -> State:
    image = decode(state["item"])
    rgb = image.read_input_pixels(input_size)
    if image.needs_map_correction():
        return {"decoded": image, "rgb": rgb, "needs_correction": True}
    decoded = image if keeps_pixels else dataclasses.replace(image, rgb=image.rgb[:0].copy())
    return {"decoded": decoded, "rgb": rgb, QUANTIZE_OUTPUT: quantize}


def _encode_item(encode: Callable[[Any, DownscaledImage, Saliency], Any], state: State) -> State:
    image, saliency = state["decoded"], state["saliency"]
    if "needs_correction" in state:
        saliency = image.correct_map(saliency)
    elif saliency.dtype == np.uint8:
        saliency = saliency / np.float32(255)
    return {"result": encode(state["item"], image, saliency)}


def _read_image(image: ImageSource) -> DownscaledImage:
    if isinstance(image, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise UsageError(
            "model(image) runs on the host, so JAX cannot trace it. Under jit, vmap or grad, "
            "call model.apply(model.params, images)."
        )
    return imaging.read_downscaled(image)


def _run_map_function(function: Callable[[np.ndarray], Any], state: DecodedState) -> PredictedState:
    return {"saliency": imaging.to_float_map(function(state["rgb"].copy()))}


def _upscale_map(_source: ImageSource, image: DownscaledImage, saliency: Saliency) -> Saliency:
    return np.clip(imaging.resize_image(saliency, image.shape), 0, 1)


def _raise_errors[Result](results: Iterator[tuple[Any, Result | PictureError]]) -> Iterator[Result]:
    for _, result in results:
        if isinstance(result, PictureError):
            raise result
        yield result
