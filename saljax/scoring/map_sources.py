"""Sources of saliency maps for each kind of method: a model, a function or a directory of maps."""

import abc
import functools
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from saljax.scoring import mirroring
from saljax.scoring.pairing import find_maps_directory, pair_maps
from saljax_common import imaging
from saljax_common.datasets import Dataset, mask_files
from saljax_common.datasets.dataset import Mask
from saljax_common.datasets.listing import hash_files
from saljax_common.errors import PictureError, UsageError
from saljax_common.inference.model import QUANTIZE_OUTPUT, Model, State
from saljax_common.runtime import files
from saljax_common.runtime.machine import count_usable_cores
from saljax_common.runtime.pipeline import PipelineStep, run_pipeline
from saljax_common.runtime.workers import pickle_for_worker

Method = Model | Callable[[np.ndarray], Any] | str | os.PathLike[str]
ScoreFunction = Callable[[mask_files.GrayImage, Mask], Any]


class MapSource(abc.ABC):
    """Provides one method's saliency maps for one dataset.

    Attributes:
        dataset: The dataset.
        workers: The number of threads for host work.
        fingerprint: A digest that is equal only for equal maps, or "" if none can be computed.
        tta: The test-time augmentation with which the maps are predicted: "none" or "flip".
    """

    fingerprint = ""
    _max_chunk_size = 1

    def __init__(self, dataset: Dataset, workers: int | None, tta: str = "none") -> None:
        """Stores the arguments. `workers` defaults to the number of usable cores."""
        self.dataset, self.tta = dataset, tta
        self.workers = workers or count_usable_cores()

    @property
    def missing_indices(self) -> set[int]:
        """The indices of the images that the method has no map of."""
        return set()

    def supports_processes(self) -> bool:
        """Returns whether worker processes can read the dataset and score the maps."""
        return bool(pickle_for_worker(self.dataset))

    def process_maps(
        self, indices: Sequence[int], score_map: ScoreFunction, executor: Executor | None = None
    ) -> Generator[tuple[int, Any | PictureError], None, None]:
        """Predicts or reads the maps of some images, and calls `score_map` on each map.

        Args:
            indices: The images' indices in the dataset.
            score_map: Takes a uint8 map [h, w], in which 255 is salient, and the bool ground truth
                [H, W]. Their sizes may differ.
            executor: Runs the host work instead of threads, if `supports_processes()`.

        Returns:
            A generator of each index in order, with the result of `score_map` or a `PictureError`.
        """
        executor = executor if executor and self.supports_processes() else None
        steps = self._create_steps(score_map, uses_processes=executor is not None)
        chunk_size = min(self._max_chunk_size, 1 + len(indices) // (16 * self.workers))
        return run_pipeline(indices, steps, self.workers, executor, chunk_size)

    @abc.abstractmethod
    def _create_steps(self, score_map: ScoreFunction, uses_processes: bool) -> list[PipelineStep]:
        """Returns the pipeline from an image's index to the result of `score_map`."""


def make_map_source(
    method: Method,
    dataset: Dataset,
    batch_size: int | None,
    workers: int | None,
    tta: str = "none",
    normalize: bool = False,
) -> MapSource:
    """Creates the map source of a method and a dataset, and checks that they are compatible.

    Args:
        method: A model, a function from an image to its map, or a directory of maps.
        dataset: The dataset to evaluate it on.
        batch_size: The number of images in a device batch, or None for the model's default.
        workers: The number of threads for host work, or None for the number of usable cores.
        tta: "flip" averages a predicted map with that of the mirror image. Files ignore it.
        normalize: Whether the maps will be min-max normalized, as for `DirectoryMapSource`.

    Returns:
        The source of the method's maps for the dataset.

    Raises:
        UsageError: If `method` has another type, a map file is ambiguous, or `method`
            is a model or a function and `dataset` has no images.
    """
    if isinstance(method, str | os.PathLike):
        return DirectoryMapSource(files.to_local_path(method), dataset, workers, normalize)
    if not callable(method):
        raise UsageError(
            f"method must be a model, a function or a directory of maps, got {method!r}."
        )
    if not dataset.has_images:
        raise UsageError(
            f"Dataset {dataset.name} has masks but no images, which a model or a function needs."
        )
    if isinstance(method, Model):
        return _ModelMapSource(method, dataset, batch_size, workers, tta)
    return _FunctionMapSource(method, dataset, workers, tta)


class DirectoryMapSource(MapSource):
    """Reads precomputed maps from image files.

    Attributes:
        directory: The directory that contains the maps.
        map_names: The path of each map relative to `directory`, by the index of its image.
    """

    _max_chunk_size = 16  # With one file per task, the scheduling overhead would be measurable.

    def __init__(
        self, directory: Path, dataset: Dataset, workers: int | None, normalize: bool
    ) -> None:
        """Finds the map of each image.

        Args:
            directory: A directory of maps, or of one subdirectory of maps per dataset.
            dataset: The dataset.
            workers: The number of threads for host work, or None for the number of usable cores.
            normalize: Whether the maps will be min-max normalized. A faint map of more than 8 bits
                is then amplified before it is rounded.

        Raises:
            UsageError: If `directory` is not a directory of maps, or a map is ambiguous.
        """
        super().__init__(dataset, workers)
        self._normalize = normalize
        self.directory = find_maps_directory(directory, dataset)
        self.map_names = pair_maps(self.directory, dataset)

    @property
    def missing_indices(self) -> set[int]:
        """The indices of the images that have no file in `map_names`."""
        return set(range(len(self.dataset))) - self.map_names.keys()

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A digest of the names and contents of the map files."""
        return hash_files(self.directory, list(self.map_names.values()))

    def _create_steps(self, score_map: ScoreFunction, uses_processes: bool) -> list[PipelineStep]:
        return [PipelineStep(functools.partial(self._score_file, score_map))]

    def _score_file(self, score_map: ScoreFunction, state: State) -> State:
        if (index := state["item"]) not in self.map_names:
            raise PictureError(f"{self.directory} has no map of {self.dataset.ids[index]}.")
        saliency = mask_files.read_map(f"{self.directory}/{self.map_names[index]}", self._normalize)
        mask = self.dataset.read_ground_truth(index, saliency.shape)
        has_mask_aspect_ratio = mask_files.has_same_aspect_ratio(saliency.shape, mask.shape)
        if self.dataset.has_images and not has_mask_aspect_ratio:
            # The method may have ignored the image's EXIF orientation.
            _, transpose = mask_files.read_geometry(self.dataset.image(index))
            transposed_map = mask_files.apply_orientation(saliency, transpose)
            if mask_files.has_same_aspect_ratio(transposed_map.shape, mask.shape):
                saliency = transposed_map
        return {"result": score_map(saliency, mask)}


class _ModelMapSource(MapSource):
    """Predicts maps with a model's stages."""

    def __init__(
        self, model: Model, dataset: Dataset, batch_size: int | None, workers: int | None, tta: str
    ) -> None:
        super().__init__(dataset, workers, tta)
        self._input_size = model.input_size
        model = mirroring.add_flip_to_model(model) if tta == "flip" else model
        self.fingerprint, self._can_quantize_output = model.fingerprint, model.can_quantize_output
        # The batch size depends on the full dataset's size, so a resumed job does not recompile.
        self._model_steps = model.create_steps(model.choose_batch_size(len(dataset), batch_size))

    def _create_steps(self, score_map: ScoreFunction, uses_processes: bool) -> list[PipelineStep]:
        quantize = uses_processes and self._can_quantize_output  # A quarter of the bytes to copy.
        decode_image = functools.partial(
            _decode_downscaled, self.dataset, self._input_size, quantize
        )
        input_keys = "saliency", "shape", "correct_map", QUANTIZE_OUTPUT
        return [
            PipelineStep(decode_image),
            *self._model_steps,
            PipelineStep(functools.partial(_score_prediction, self.dataset, score_map), input_keys),
        ]


class _FunctionMapSource(MapSource):
    """Predicts maps with a function, on the caller's thread because it may not be thread-safe."""

    def __init__(self, function: Callable, dataset: Dataset, workers: int | None, tta: str) -> None:
        super().__init__(dataset, workers, tta)
        self._function = mirroring.add_flip_to_function(function) if tta == "flip" else function

    def supports_processes(self) -> bool:
        return False

    def _create_steps(self, score_map: ScoreFunction, uses_processes: bool) -> list[PipelineStep]:
        def decode_image(state: State) -> State:
            return {"rgb": np.array(imaging.read_rgb(self.dataset.image(state["item"])))}

        def predict_map(state: State) -> State:
            rgb = state["rgb"]
            return {"gray": np.array(imaging.to_uint8_map(self._function(rgb), rgb.shape))}

        def score_prediction(state: State) -> State:
            mask = self.dataset.read_ground_truth(state["item"], state["gray"].shape)
            return {"result": score_map(state["gray"], mask)}

        return [
            PipelineStep(decode_image),
            PipelineStep(predict_map, is_thread_safe=False),
            PipelineStep(score_prediction, ["gray"]),
        ]


def _decode_downscaled(dataset: Dataset, input_size: int, quantize: bool, state: State) -> State:
    """Decodes an image for a model. If the image must correct its map, the map stays float32."""
    image = imaging.read_downscaled(dataset.image(state["item"]))
    rgb = image.read_input_pixels(input_size)
    if image.needs_map_correction():
        return {"rgb": rgb, "shape": image.shape, "correct_map": image.correct_map}
    return {"rgb": rgb, "shape": image.shape, QUANTIZE_OUTPUT: quantize}


def _score_prediction(dataset: Dataset, score_map: ScoreFunction, state: State) -> State:
    """Scores a model's map as uint8 at its image's size, as `saljax predict` would write it."""
    saliency, shape = state["saliency"], state["shape"]
    if "correct_map" in state:
        saliency = state["correct_map"](saliency)
    if saliency.dtype == np.uint8:
        saliency = imaging.resize_image(saliency, shape)
    else:
        saliency = imaging.quantize_map(saliency, shape)
    return {"result": score_map(saliency, dataset.read_ground_truth(state["item"], shape))}
