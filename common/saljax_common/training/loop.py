"""The training loop."""

import contextlib
import copy
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from saljax_common import serialization
from saljax_common.datasets import Dataset
from saljax_common.errors import SaljaxError
from saljax_common.inference.devices import has_accelerator
from saljax_common.runtime import hosts
from saljax_common.runtime.parallel import check_not_forked
from saljax_common.serialization import StoredModel
from saljax_common.training import data, workdir as workdirs
from saljax_common.training.batches import BatchLoader
from saljax_common.training.checkpoints import CheckpointStore
from saljax_common.training.distillation import Teacher
from saljax_common.training.monitor import TrainingMonitor, draw_curves
from saljax_common.training.plan import RunPlan, plan_run
from saljax_common.training.recipes import ConfigRequest
from saljax_common.training.record import TrainingRecord
from saljax_common.training.step import Metrics, StepRunner, TrainState, get_state_shapes
from saljax_common.training.task import Params, Phase, Task
from saljax_common.training.termination import defer_sigterm
from saljax_common.training.writer import OutputWriter

SYNC_INTERVAL_STEPS = 10
"""The steps between early-stopping checks, and between host synchronizations on an accelerator."""
REPORT_COUNT = 100
"""The number of training reports in a run whose steps are fast."""
MAX_REPORT_INTERVAL_SECONDS = 60.0
"""The step time after which a report is logged, regardless of the number of steps."""
CURVES_INTERVAL_SECONDS = 30.0
"""The minimum time between drawings of `curves.png`, except for the one that ends a run."""

_log = logging.getLogger("saljax")


def run_training(
    task: Task,
    dataset: Dataset | Sequence[Dataset],
    workdir: Path,
    init: StoredModel | None = None,
    teacher: Teacher | None = None,
    request: ConfigRequest | None = None,
    overwrite: bool = False,
    validation_dataset: Dataset | None = None,
    restore_params: Callable[[Params], Params] = lambda params: params,
) -> None:
    """Runs or resumes training, and writes the model directories `best/` and `last/` in `workdir`.

    Args:
        task: The method-specific functions and config.
        dataset: The images and masks, in one dataset or several.
        workdir: A new directory, or that of the same run. All hosts must share it.
        init: A model whose params replace the task's initial params.
        teacher: The model that `task.config.teacher` names.
        request: How the config was specified, which is stored in the workdir.
        overwrite: Whether to restart in a workdir that contains another run or other files. They
            are deleted only after a first step has succeeded.
        validation_dataset: The validation split. By default it is a fraction of `dataset`.
        restore_params: Maps `init.params` to the task's params. A resumed run does not call it.

    Raises:
        UsageError: If the workdir is locked or contains another run, `init` does not match the
            task, the dataset or distillation inputs are invalid, or a step exceeds the memory.
        SaljaxError: If a file is unreadable or the loss is not finite, or on SIGTERM, after a
            checkpoint is saved.
    """
    check_not_forked()
    config, is_primary_host = task.config, hosts.join_job()[0] == 0
    with hosts.synchronize_hosts():
        plan = plan_run(task, dataset, validation_dataset, workdir, init, teacher, request)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(False))
        param_shapes = jax.eval_shape(task.init, jax.random.key(0))
        lock = workdirs.lock_workdir(workdir, plan.metadata, config, overwrite)
        has_other_outputs = stack.enter_context(lock)
        checkpoint_directory = workdir / workdirs.CHECKPOINT_DIRECTORY
        record, state = TrainingRecord(), None
        if not has_other_outputs:
            with contextlib.closing(CheckpointStore(checkpoint_directory, config)) as checkpoints:
                get_shapes = functools.partial(get_state_shapes, task, param_shapes)
                record, state = checkpoints.restore(get_shapes)
        if state and is_primary_host:
            _log.info("resuming from step %d", record.step)
        if not record.is_finished(config):
            with hosts.synchronize_hosts():
                if state:
                    initial_params = {}
                elif init:
                    initial_params = restore_params(init.params)
                    serialization.check_param_shapes(initial_params, param_shapes, "The init model")
                else:
                    initial_params = task.load_pretrained_params(param_shapes)
                example_shape = data.get_example_shape(task.prepare_example)
            runner = StepRunner(task, example_shape, param_shapes, initial_params, record.step)
            stack.callback(runner.close)
            loader = _prepare_examples(task, plan, workdir, example_shape, runner)
            if has_other_outputs:
                _run_trial_step(task, runner, loader)
            _start_run(plan, workdir, task, has_other_outputs)
            trainer = _Trainer(
                task,
                runner,
                loader,
                record,
                state or {"params": runner.init_params()},
                workdir,
                plan.model,
                _enter_closing(stack, CheckpointStore(checkpoint_directory, config)),
                _enter_closing(stack, TrainingMonitor(workdir, record, config, is_primary_host)),
                _enter_closing(stack, OutputWriter(has_accelerator() and jax.process_count() == 1)),
            )
            trainer.run_phases()
        with hosts.synchronize_hosts():
            if is_primary_host:
                workdirs.remove_prepared_examples(workdir)


def _enter_closing[Resource: Any](stack: contextlib.ExitStack, resource: Resource) -> Resource:
    stack.callback(resource.close)
    return resource


def _prepare_examples(
    task: Task, plan: RunPlan, workdir: Path, example_shape: tuple[int, ...], runner: StepRunner
) -> BatchLoader:
    """Writes the example cache while `runner` compiles, and waits for both."""
    directory = workdirs.get_example_directory(workdir, plan.metadata, plan.split_ids)
    splits = [plan.training, plan.validation]
    store = data.ExampleStore(directory, splits, task.prepare_example, example_shape)
    if jax.process_index() == 0:
        for dataset in plan.datasets:
            dataset.log_mask_encoding()
        _log.info("preparing %d examples, and compiling the training step", sum(map(len, splits)))
    with hosts.synchronize_hosts():
        store.write_examples(task.allows_worker_processes, runner.check_compilation)
        runner.check_compilation(wait=True)
    return BatchLoader(task.config, store, *map(len, splits))


def _run_trial_step(task: Task, runner: StepRunner, loader: BatchLoader) -> None:
    """Runs the first step and discards its result, so that a run that fails replaces nothing."""
    phase = next(phase for phase in task.phases if phase.steps)
    (batch,) = loader.load_training_batches(range(1))
    state, metrics = runner.run_step(
        phase, runner.init_state(phase, runner.init_params()), batch, 0
    )
    _check_finite(1, "the loss", metrics["loss"])
    _check_finite(1, "a param", *jax.tree.leaves(state["params"]))


def _start_run(plan: RunPlan, workdir: Path, task: Task, has_other_outputs: bool) -> None:
    """Makes `workdir` belong to the run, replacing any other run's outputs."""
    with hosts.synchronize_hosts():
        if jax.process_index() == 0:
            if has_other_outputs:
                workdirs.delete_outputs(workdir)
            directory = workdirs.get_example_directory(workdir, plan.metadata, plan.split_ids)
            workdirs.remove_prepared_examples(workdir, keep=directory.name)
            workdirs.write_run_metadata(workdir, plan.metadata, task.config, plan.split_ids)
            image_counts = plan.training.image_count, plan.validation.image_count
            _log.info("training on %d images, validating on %d", *image_counts)


@dataclasses.dataclass
class _Trainer:
    """Runs the remaining steps, with reports, validation and checkpoints between them."""

    task: Task
    runner: StepRunner
    loader: BatchLoader
    record: TrainingRecord
    state: TrainState
    workdir: Path
    model: StoredModel
    checkpoints: CheckpointStore
    monitor: TrainingMonitor
    writer: OutputWriter
    last_drawing_time: float = dataclasses.field(default_factory=time.monotonic)

    def run_phases(self) -> None:
        """Trains from `record.step` to the last step, or until early stopping."""
        with defer_sigterm() as has_received_sigterm:
            for phase, steps in self.task.get_schedule():
                if self.record.step == 0 and steps and phase.runs_validation:
                    self._run_validation(phase)
                if steps and self.record.step == steps.start:
                    self.state = self.runner.init_state(phase, self.state["params"])
                remaining_steps = range(max(steps.start, self.record.step), steps.stop)
                if remaining_steps and not self.record.stopped:
                    self._run_phase(phase, remaining_steps, has_received_sigterm)
            self.writer.wait()

    def _run_phase(
        self, phase: Phase, steps: range, has_received_sigterm: Callable[[], bool]
    ) -> None:
        config, record = self.task.config, self.record
        sync_interval = SYNC_INTERVAL_STEPS if has_accelerator() else 1
        report_interval = max(config.steps // REPORT_COUNT, 1)
        intervals = (sync_interval, config.validate_every, config.checkpoint_every)
        pending_metrics: list[Metrics] = []
        self.monitor.reset_timer()
        with contextlib.closing(self.loader.load_training_batches(steps)) as batches:
            for step in steps:
                with self.monitor.time_data_wait():
                    batch = next(batches)
                self.state, metrics = self.runner.run_step(phase, self.state, batch, step)
                pending_metrics.append(jax.copy_to_host_async(metrics))

                step_count = step + 1
                if step_count < steps.stop and all(step_count % interval for interval in intervals):
                    continue
                self._record_metrics(pending_metrics)
                pending_metrics.clear()
                is_check_due = step_count % SYNC_INTERVAL_STEPS == 0
                record.stopped = is_check_due and record.has_plateaued(config)
                is_last_step = step_count == steps.stop or record.stopped
                is_terminated = has_received_sigterm()
                is_overdue = self.monitor.seconds_since_report > MAX_REPORT_INTERVAL_SECONDS
                if is_last_step or is_overdue or step_count % report_interval < sync_interval:
                    self.monitor.report_training(phase.name)
                is_validation_due = is_last_step or step_count % config.validate_every == 0
                if phase.runs_validation and is_validation_due:
                    self._run_validation(phase)
                if is_last_step or is_terminated or step_count % config.checkpoint_every == 0:
                    self._save_checkpoint(is_terminated or record.is_finished(config))
                if record.stopped:
                    self.monitor.log_message("stopping early: training accuracy has plateaued")
                    return
                if is_terminated and step_count < config.steps:
                    self.writer.wait()
                    with hosts.synchronize_hosts():
                        raise SaljaxError(
                            f"Saved step {step_count} on SIGTERM; run the command again to resume."
                        )

    def _record_metrics(self, pending_metrics: list[Metrics]) -> None:
        """Blocks until the dispatched steps finish, and records their metrics."""
        for metrics in jax.device_get(pending_metrics):
            self.record.step += 1
            _check_finite(self.record.step, "the loss", metrics["loss"])
            if "accuracy" in metrics:
                self.record.update_accuracy(float(metrics["accuracy"]), self.task.config)
            self.monitor.record_step(metrics)

    def _run_validation(self, phase: Phase) -> None:
        """Evaluates the validation split, and saves `best/` if the MAE is the lowest so far."""
        params = self.state["params"]
        with contextlib.closing(self.loader.load_validation_batches()) as batches:
            metrics, previews = self.runner.run_validation(params, batches)
        _check_finite(self.record.step, "the validation MAE", metrics["mae"])
        with hosts.synchronize_hosts():
            if metrics["mae"] < self.record.best_mae and jax.process_index() == 0:
                stored_params = jax.device_get(self.task.select_stored_params(params))
                self.writer.submit(functools.partial(self._write_model, "best", stored_params))
        self.monitor.report_validation(phase.name, metrics, previews)

    def _save_checkpoint(self, is_final: bool) -> None:
        record, state = copy.deepcopy(self.record), self.state
        if self.writer.is_asynchronous:  # The next step donates the device buffers.
            state = jax.device_get(state)
        self.writer.submit(functools.partial(self._write_checkpoint, record, state, is_final))
        self.monitor.reset_timer()

    def _write_checkpoint(self, record: TrainingRecord, state: TrainState, is_final: bool) -> None:
        params = jax.device_get(state["params"])
        _check_finite(record.step, "a param", *jax.tree.leaves(params))
        with hosts.synchronize_hosts():
            # The checkpoint is written last, so that its existence implies that these are current.
            if jax.process_index() == 0:
                self._write_model("last", self.task.select_stored_params(params))
                if is_final or time.monotonic() - self.last_drawing_time > CURVES_INTERVAL_SECONDS:
                    draw_curves(self.workdir, record)
                    self.last_drawing_time = time.monotonic()
        self.checkpoints.save(record, state)

    def _write_model(self, name: str, params: Params) -> None:
        model = dataclasses.replace(self.model, params=params)
        serialization.write_model(self.workdir / name, model)


def _check_finite(step: int, description: str, *values: Any) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise SaljaxError(
            f"Stopped at step {step}: {description} is not finite. Earlier checkpoints are "
            "intact. Try a lower learning rate in a new workdir."
        )
