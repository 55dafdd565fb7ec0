"""Test-time augmentation: the mean of an image's map and its mirror image's map, mirrored back."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from saljax_common import imaging
from saljax_common.inference.model import HostStage, Model, Stage, State

_MIRRORED = "mirrored"
"""The state key of the mirror image's own state."""


def add_flip_to_model(model: Model) -> Model:
    """Returns a model that runs each stage of `model` on the image and on its mirror image."""
    paired_stages = (
        HostStage(functools.partial(_run_on_both_states, stage.function), stage.batch_size)
        if isinstance(stage, HostStage)
        else _PairedStage(stage)
        for stage in model.stages
    )
    stages = HostStage(_add_mirrored_state), *paired_stages, HostStage(_average_states)
    return Model(model.name, stages, model.fingerprint and f"{model.fingerprint} flip")


def add_flip_to_function(function: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    """Returns a function that calls `function` on a uint8 image [H, W, 3] and its mirror image."""

    def predict_both_maps(rgb: np.ndarray) -> np.ndarray:
        images = rgb, rgb[:, ::-1].copy()
        return _average_maps(*(imaging.to_float_map(function(image)) for image in images))

    return predict_both_maps


@dataclasses.dataclass(frozen=True)
class _PairedStage:
    """Runs a device stage on a batch, and then on its mirror images."""

    stage: Stage

    @property
    def batch_size(self) -> int:
        return self.stage.batch_size

    @property
    def input_size(self) -> int:
        return getattr(self.stage, "input_size", 0)

    @property
    def inputs(self) -> tuple[str, ...] | None:
        inputs = getattr(self.stage, "inputs", None)
        return inputs and (*inputs, _MIRRORED)

    def __call__(self, states: Sequence[State], batch_size: int) -> list[State]:
        mirrored_states = [state[_MIRRORED] for state in states]
        outputs = self.stage(states, batch_size), self.stage(mirrored_states, batch_size)
        return [
            {**entries, _MIRRORED: mirrored_state | mirrored_entries}
            for entries, mirrored_entries, mirrored_state in zip(
                *outputs, mirrored_states, strict=True
            )
        ]


def _add_mirrored_state(state: State) -> State:
    return {_MIRRORED: {"rgb": state["rgb"][:, ::-1].copy()}}


def _run_on_both_states(function: Callable[[Any], Mapping[str, Any]], state: State) -> State:
    return {**function(state), _MIRRORED: {**state[_MIRRORED], **function(state[_MIRRORED])}}


def _average_states(state: State) -> State:
    return {"saliency": _average_maps(state["saliency"], state[_MIRRORED]["saliency"])}


def _average_maps(saliency: np.ndarray, mirrored_saliency: np.ndarray) -> np.ndarray:
    return (saliency + imaging.resize_image(mirrored_saliency, saliency.shape)[:, ::-1]) / 2
