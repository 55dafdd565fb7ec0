"""Reports of a training run: log lines, TensorBoard, `history.csv` and `curves.png`."""

import contextlib
import csv
import io
import logging
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

from saljax_common.runtime import files
from saljax_common.training.config import TrainingConfig
from saljax_common.training.record import TrainingRecord
from saljax_common.training.workdir import HISTORY_FILE

_log = logging.getLogger("saljax")


def write_history(workdir: Path, record: TrainingRecord) -> None:
    """Writes `record.history` to `history.csv` in `workdir`. A metric not measured is empty."""
    names = {name for row in record.history for name in row} - {"step", "phase"}
    columns = sorted(names, key=lambda name: (name.startswith("validation_"), name != "loss", name))
    text = io.StringIO()
    writer = csv.DictWriter(text, ["step", "phase", *columns], lineterminator="\n")
    writer.writeheader()
    writer.writerows(record.history)
    files.write_bytes(workdir / HISTORY_FILE, text.getvalue().encode())


def draw_curves(workdir: Path, record: TrainingRecord) -> None:
    """Writes `curves.png` in `workdir`: each phase's loss and the validation MAE in `record`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss_axes, mae_axes = figure.subplots(1, 2)
    losses = record.losses
    for phase_name in dict.fromkeys(name for _, name, _ in losses):
        points = [(step, loss) for step, name, loss in losses if name == phase_name]
        loss_axes.semilogy(*zip(*points, strict=True), ".-", markersize=3, label=phase_name)
        loss_axes.legend()
    mae_axes.semilogy(*zip(*record.validations, strict=True), "o-")
    loss_axes.set(xlabel="step", ylabel="training loss")
    mae_axes.set(xlabel="step", ylabel="validation MAE")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    files.write_bytes(workdir / "curves.png", buffer.getvalue())


class TrainingMonitor:
    """Collects step metrics and timings, and reports them.

    Attributes:
        seconds_since_report: The total duration of the steps since the last training report.
    """

    def __init__(
        self, workdir: Path, record: TrainingRecord, config: TrainingConfig, is_primary_host: bool
    ) -> None:
        """Opens the TensorBoard event file, and resets `history.csv` to the content of `record`.

        Args:
            workdir: The directory of `tensorboard/` and `history.csv`.
            record: The run's progress, to which each report is added.
            config: Provides the total number of steps.
            is_primary_host: Whether this host writes log lines and files.
        """
        self._workdir, self._record, self._total_steps = workdir, record, config.steps
        self._is_primary_host = is_primary_host
        # Purging hides the events that a killed run logged after its last checkpoint.
        purge_step = record.step + 1 if record.step else 0
        self._writer = SummaryWriter(
            str(workdir / "tensorboard"), purge_step=purge_step, write_to_disk=is_primary_host
        )
        self._write_history()
        self._timed_step_count = 0
        self.seconds_since_report = self._data_wait_seconds = 0.0
        self.reset_timer()

    def reset_timer(self) -> None:
        """Excludes the time since the last step, such as compilation, from the step duration."""
        self._timer_start = time.perf_counter()

    @contextlib.contextmanager
    def time_data_wait(self) -> Iterator[None]:
        """Counts the duration of the `with` block as time spent waiting for data."""
        start_time = time.perf_counter()
        yield
        self._data_wait_seconds += time.perf_counter() - start_time

    def record_step(self, metrics: dict[str, float]) -> None:
        """Records the `metrics` and the duration of a finished step."""
        self._record.add_step_metrics(metrics)
        self._timed_step_count += 1
        self.seconds_since_report += time.perf_counter() - self._timer_start
        self.reset_timer()

    def report_training(self, phase_name: str) -> None:
        """Reports the mean metrics and speed since the last report, under `phase_name`."""
        step, metrics = self._record.step, self._record.add_training_report(phase_name)
        step_seconds = self.seconds_since_report / self._timed_step_count
        wait_fraction = self._data_wait_seconds / self.seconds_since_report
        self._timed_step_count, self.seconds_since_report, self._data_wait_seconds = 0, 0.0, 0.0
        self._write_history()
        scalars = {**metrics, "seconds_a_step": step_seconds, "data_wait": wait_fraction}
        for name, value in scalars.items():
            self._writer.add_scalar(f"{phase_name}/{name}", value, step)
        remaining_time = timedelta(seconds=round(step_seconds * (self._total_steps - step)))
        self.log_message(
            f"{phase_name}, loss {metrics['loss']:.4f}, {step_seconds:.3f} s/step "
            f"({wait_fraction:.1%} waiting for data), {remaining_time} remaining"
        )

    def report_validation(
        self, phase_name: str, metrics: dict[str, float], previews: np.ndarray
    ) -> None:
        """Reports the result of a validation.

        Args:
            phase_name: The name of the current phase.
            metrics: The mean of each metric, including "mae", "adaptive_f" and "s_measure".
            previews: Pairs of a map and its mask for TensorBoard, [count, 2, h, w] in [0, 1].
        """
        self._record.add_validation(phase_name, metrics)
        self._write_history()
        for name, value in metrics.items():
            self._writer.add_scalar(f"validation/{name}", value, self._record.step)
        grid = np.hstack([np.vstack(pair) for pair in previews]).astype(np.float32).clip(0, 1)
        self._writer.add_image("validation/maps", grid, self._record.step, dataformats="HW")
        self._writer.flush()
        self.log_message(
            f"validation MAE {metrics['mae']:.4f} (best {self._record.best_mae:.4f}), "
            f"adaptive F {metrics['adaptive_f']:.4f}, S {metrics['s_measure']:.4f}"
        )
        self.reset_timer()

    def _write_history(self) -> None:
        if self._is_primary_host:
            write_history(self._workdir, self._record)

    def close(self) -> None:
        """Flushes and closes the TensorBoard event file."""
        self._writer.close()

    def log_message(self, message: str) -> None:
        """Logs `message` after the current step number, on the primary host only."""
        if self._is_primary_host:
            _log.info("step %d/%d: %s", self._record.step, self._total_steps, message)
