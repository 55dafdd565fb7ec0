"""The progress of a run, which checkpoints store so that resuming is exact."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from saljax_common.training.config import TrainingConfig

ACCURACY_SMOOTHING = 0.99


@dataclasses.dataclass
class TrainingRecord:
    """The step count, metric history and early-stopping state. The field names are stored keys.

    Attributes:
        step: The number of completed steps.
        losses: Entries of [step, phase name, mean loss since the previous entry].
        validations: Entries of [step, validation MAE].
        smoothed_accuracy: The exponential moving average of the training accuracy.
        anchor: [step, `smoothed_accuracy`] at its last change of more than `stop_tolerance`.
        stopped: Whether early stopping has ended the run.
        history: The rows of `history.csv`, each with "step", "phase" and metrics by name.
        metric_sums: The sum of each training metric over the steps since the last report.
        summed_step_count: The number of those steps.
    """

    step: int = 0
    losses: list[list] = dataclasses.field(default_factory=list)
    validations: list[list] = dataclasses.field(default_factory=list)
    smoothed_accuracy: float = 0.0
    anchor: list = dataclasses.field(default_factory=lambda: [0, 0.0])
    stopped: bool = False
    history: list[dict] = dataclasses.field(default_factory=list)
    metric_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_step_count: int = 0

    @property
    def best_mae(self) -> float:
        """The lowest validation MAE so far, or infinity before the first validation."""
        return min((mae for _, mae in self.validations), default=float("inf"))

    def add_step_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Adds the scalar `metrics` of a finished step to `metric_sums`."""
        for name, value in metrics.items():
            self.metric_sums[name] = self.metric_sums.get(name, 0.0) + float(value)
        self.summed_step_count += 1

    def add_training_report(self, phase_name: str) -> dict[str, float]:
        """Records the mean metrics since the last report under `phase_name`, and returns them."""
        means = {name: total / self.summed_step_count for name, total in self.metric_sums.items()}
        self.metric_sums, self.summed_step_count = {}, 0
        self.losses.append([self.step, phase_name, means["loss"]])
        self._update_history(phase_name, means)
        return means

    def add_validation(self, phase_name: str, metrics: Mapping[str, float]) -> None:
        """Records the validation `metrics`, which include "mae", under `phase_name`."""
        self.validations.append([self.step, metrics["mae"]])
        self._update_history(phase_name, {f"validation_{name}": metrics[name] for name in metrics})

    def _update_history(self, phase_name: str, metrics: Mapping[str, float]) -> None:
        if not self.history or self.history[-1]["step"] != self.step:
            self.history.append({"step": self.step, "phase": phase_name})
        self.history[-1].update(metrics)

    def update_accuracy(self, accuracy: float, config: TrainingConfig) -> None:
        """Adds a step's `accuracy` to the average; updates `anchor` by `config.stop_tolerance`."""
        weight = max(1 - ACCURACY_SMOOTHING, 1 / self.step)
        self.smoothed_accuracy += weight * (accuracy - self.smoothed_accuracy)
        if abs(self.smoothed_accuracy - self.anchor[1]) > config.stop_tolerance:
            self.anchor = [self.step, self.smoothed_accuracy]

    def has_plateaued(self, config: TrainingConfig) -> bool:
        """Returns whether the smoothed accuracy was stable for `config.stop_patience` steps."""
        return bool(self.anchor[0]) and 0 < config.stop_patience <= self.step - self.anchor[0]

    def is_finished(self, config: TrainingConfig) -> bool:
        """Returns whether the run has stopped early or completed `config.steps` steps."""
        return self.stopped or self.step == config.steps
