"""Orbax checkpoints of the params, the optimizer state and the training record."""

import contextlib
import dataclasses
import glob
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from saljax_common import migrations, serialization
from saljax_common.errors import SaljaxError, UsageError, format_sample_list
from saljax_common.inference.devices import make_shardings
from saljax_common.runtime import hosts
from saljax_common.training.config import TrainingConfig
from saljax_common.training.record import TrainingRecord
from saljax_common.training.workdir import CHECKPOINT_DIRECTORY, RUN_FILE

_CORRUPTION_ERRORS = FileNotFoundError, KeyError, json.JSONDecodeError, UnicodeError
_CORRUPTION_STATUS = re.compile("DATA_LOSS|NOT_FOUND|OUT_OF_RANGE")


class CheckpointStore:
    """A directory with one checkpoint subdirectory per saved step."""

    def __init__(self, directory: Path, config: TrainingConfig) -> None:
        """Opens `directory`, in which the latest `config.keep_checkpoints` checkpoints are kept."""
        options = ocp.CheckpointManagerOptions(
            max_to_keep=config.keep_checkpoints,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        self._directory, self._exit_stack = directory, contextlib.ExitStack()
        safe_path = self._exit_stack.enter_context(_make_glob_safe_path(directory.resolve()))
        self._manager = ocp.CheckpointManager(safe_path, options=options)

    def save(self, record: TrainingRecord, state: Any) -> None:
        """Atomically writes `record` and the pytree `state` as the checkpoint of `record.step`.

        Raises:
            SaljaxError: If the checkpoint cannot be written.
        """
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state), record=ocp.args.JsonSave(dataclasses.asdict(record))
        )
        try:
            self._manager.save(record.step, args=items)
        except ValueError as error:  # TensorStore raises ValueError for a full disk.
            cause = _summarize_error(error)
            raise SaljaxError(f"Cannot write to {self._directory}: {cause}") from error

    def restore(self, get_state_shapes: Callable[[int], Any]) -> tuple[TrainingRecord, Any]:
        """Reads the latest checkpoint.

        Args:
            get_state_shapes: Returns the shapes and dtypes of the state after a number of steps.

        Returns:
            The record and the state, replicated on all devices; or a new record and None if
            there is no checkpoint.

        Raises:
            SaljaxError: If the checkpoint is corrupt or unreadable.
        """
        step = self._manager.latest_step()
        if step is None:
            return TrainingRecord(), None
        sharding, _ = make_shardings(jax.devices())
        abstract_state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            get_state_shapes(step),
        )
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(abstract_state), record=ocp.args.JsonRestore()
        )
        path = self._directory / str(step)
        try:
            with hosts.synchronize_hosts():
                if jax.process_index() == 0:
                    migrations.repair_checkpoint_index(path.resolve() / "state")
            restored = self._manager.restore(step, args=items)
        except Exception as error:  # Orbax raises many types, including Exception itself.
            cause = _summarize_error(error)
            if isinstance(error, _CORRUPTION_ERRORS) or _CORRUPTION_STATUS.search(str(error)):
                raise SaljaxError(
                    f"Checkpoint {path} is corrupt ({cause}); move it out of {self._directory} "
                    "to resume from the previous checkpoint."
                ) from error
            raise SaljaxError(f"Cannot restore {path} ({cause}); it is unchanged.") from error
        return TrainingRecord(**migrations.upgrade_record(restored.record)), restored.state

    def close(self) -> None:
        """Stops Orbax's threads, and removes any temporary symlink."""
        self._manager.close()
        self._exit_stack.close()


def read_checkpoint(workdir: Path, step: int) -> serialization.StoredModel:
    """Reads the model in a kept checkpoint. It does not lock the workdir, so the run may be active.

    Args:
        workdir: A run's directory.
        step: The number of completed steps at which the checkpoint was saved.

    Returns:
        What `last/` contained at that step.

    Raises:
        UsageError: If `workdir` has no readable checkpoint of `step`.
    """
    if not (workdir / RUN_FILE).is_file():
        raise UsageError(f"{workdir} has no {RUN_FILE}: only a workdir has steps to select.")
    directory = workdir / CHECKPOINT_DIRECTORY
    steps = sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())
    if step not in steps:
        raise UsageError(
            f"{workdir} has no checkpoint of step {step}; the kept steps are "
            f"{format_sample_list(steps[::-1]) or 'none'}. The config fields checkpoint_every and "
            "keep_checkpoints select them."
        )
    model = serialization.read_model(workdir / "last")  # It has the paths of the stored params.
    item = {"params": model.params}
    restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
    # Each host reads on its own, without Orbax's barriers.
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(index, {index}, f"host{index}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    try:
        with _make_glob_safe_path(directory.resolve()) as safe_path:
            path = safe_path / str(step) / "state"
            migrations.repair_checkpoint_index(path.resolve())
            args = ocp.args.PyTreeRestore(item, restore_args, partial_restore=True)
            with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
                model = dataclasses.replace(model, **checkpointer.restore(path, args=args))
    except Exception as error:  # Orbax raises many types, including Exception itself.
        cause = _summarize_error(error)
        raise UsageError(f"Cannot read checkpoint {directory / str(step)} ({cause}).") from error
    return dataclasses.replace(model, checksum=serialization.compute_model_checksum(model, False))


@contextlib.contextmanager
def _make_glob_safe_path(directory: Path) -> Iterator[Path]:
    """Yields `directory`, or a temporary symlink to it if its path has glob characters.

    Orbax interprets its directory as a glob pattern, so it cannot restore from `run[1]`.
    """
    if glob.escape(str(directory)) == str(directory):
        yield directory
        return
    directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        symlink = Path(temporary_directory, directory.name)
        symlink.symlink_to(directory)
        yield symlink


def _summarize_error(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
