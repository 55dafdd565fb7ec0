"""The interface between a method and the training loop."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from saljax_common.synthetic import ImageSampler, SyntheticSample, draw_sample
from saljax_common.training.config import TrainingConfig

Params = Any
"""Nested dicts of float32 arrays, with strings as keys."""

Examples = UInt8[Array, "batch *example"]
LossFunction = Callable[[Params, Examples, PRNGKeyArray], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Phase:
    """A range of consecutive steps with one loss and one optimizer.

    Attributes:
        name: The phase's name in logs and TensorBoard tags.
        steps: The number of steps, which may be 0.
        loss: Maps the params, a batch and one random key per example to per-example metrics
            [batch]. The batch mean of `"loss"` is minimized, and all metrics are logged. The
            optional entry `COLLECTIONS` has new values for that entry of the params, such as
            batch statistics, which the optimizer does not update. Steps cycle through a sequence
            of loss functions.
        optimizer: Its `update` also receives the step's mean loss, as `value`.
        runs_validation: False if the params cannot predict a map yet, as in pretraining.
        is_trainable: Returns whether the param at a tree path is trained. No gradient is computed
            for the others.
    """

    name: str
    steps: int
    loss: LossFunction | Sequence[LossFunction]
    optimizer: optax.GradientTransformation
    runs_validation: bool = True
    is_trainable: Callable[[tuple[str, ...]], bool] = lambda path: True


@dataclasses.dataclass(frozen=True)
class Task:
    """The method-specific functions and config of a training run.

    Attributes:
        method: The method's name in model directories.
        config: The method's config, which extends the training loop's.
        prepare_example: Maps a uint8 image [h, w, 3] and its target [h, w] (255 is salient) to a
            uint8 example of a fixed shape. It runs once per image on the host, and its results
            are cached on disk, so augmentation belongs in the loss.
        init: Maps a random key to the initial params. It runs under `jit`.
        phases: The phases in order. Their steps sum to `config.steps`.
        predict: Maps the params and a batch to the predicted maps and the ground-truth masks,
            both [batch, h, w] in [0, 1], where 1 is salient.
        load_pretrained_params: Maps the param shapes to the top-level entries that are pretrained.
        draw_sample: Generates one of the synthetic samples that `config.drawn_share` requests.
        code_digests: The digest of each custom component. Resuming requires equal digests.
        select_stored_params: Selects the params that a model directory stores.
        description: JSON values that are added to a model directory's `trained_on`.
        allows_worker_processes: Whether `prepare_example` needs no device, so that it may run in
            worker processes.
        needs_full_resolution: Whether `prepare_example` receives images at their stored size,
            instead of at most the working size of `imaging.read_downscaled`.
    """

    method: str
    config: TrainingConfig
    prepare_example: Callable[[UInt8[np.ndarray, "h w 3"], UInt8[np.ndarray, "h w"]], np.ndarray]
    init: Callable[[PRNGKeyArray], Params]
    phases: Sequence[Phase]
    predict: Callable[
        [Params, Examples], tuple[Float[Array, "batch h w"], Float[Array, "batch h w"]]
    ]
    load_pretrained_params: Callable[[Params], Params] = lambda shapes: {}
    draw_sample: Callable[[np.random.Generator, ImageSampler], SyntheticSample] = draw_sample
    code_digests: dict[str, str] = dataclasses.field(default_factory=dict)
    select_stored_params: Callable[[Params], Params] = lambda params: params
    description: dict[str, Any] = dataclasses.field(default_factory=dict)
    allows_worker_processes: bool = False
    needs_full_resolution: bool = False

    def get_schedule(self) -> list[tuple[Phase, range]]:
        """Returns each phase with its range of steps, numbered from 0 over the whole run."""
        bounds = itertools.accumulate((phase.steps for phase in self.phases), initial=0)
        ranges = itertools.starmap(range, itertools.pairwise(bounds))
        return list(zip(self.phases, ranges, strict=True))
