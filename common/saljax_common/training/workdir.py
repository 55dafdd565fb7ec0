"""The workdir, which belongs to one run: one method, config, dataset and initial model."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from saljax_common import hashing, migrations
from saljax_common.config import get_fields
from saljax_common.errors import UsageError
from saljax_common.runtime import files, hosts, overwrite_guard
from saljax_common.training.config import TrainingConfig
from saljax_common.training.recipes import CHECKPOINT_FIELDS, ConfigRequest

FORMAT_VERSION = 1
RUN_FILE, SPLIT_FILE, HISTORY_FILE = "run.json", "split.json", "history.csv"
CHECKPOINT_DIRECTORY = "checkpoints"
_EXAMPLES_DIRECTORY, _LOCK_FILE = ".prepared", ".lock"
# `RUN_FILE` marks the other outputs as saljax's, so it is deleted last.
_OUTPUT_NAMES: tuple[str, ...] = (CHECKPOINT_DIRECTORY, "best", "last", "config.json", "curves.png")
_OUTPUT_NAMES += (SPLIT_FILE, HISTORY_FILE, RUN_FILE)
_TRACING_PACKAGES = ("saljax", "jax", "jaxlib", "flax", "optax")
"""The packages whose versions can change the digest of a traced function."""
_RECORDED_PACKAGES = (*_TRACING_PACKAGES, "orbax-checkpoint", "numpy", "pillow")
_CODE_DIGEST_LABELS = {"optimiser": "optimizer", "starting point": "set of initial params"}
"""The wording in messages for stored keys of `RunMetadata.code`."""

_log = logging.getLogger("saljax")


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    """The identity of a run. The field names are the keys of `run.json`.

    Attributes:
        method: The method's name.
        config: The result of `get_identity_fields`.
        dataset: The fingerprint of the training datasets.
        init: The checksum of the initial model, if any.
        request: How the config was specified.
        code: `Task.code_digests`.
        distillation: `Distillation.fingerprints`: the digests of teacher maps and unlabeled images.
        validation_dataset: The fingerprint of a separate validation dataset, if any.
        mask_encoding: The encoding of each dataset's masks; empty if it was not stored.
        versions: The package versions at the start of the run; empty until it is stored.
    """

    method: str
    config: dict[str, Any]
    dataset: str
    init: str | None
    request: ConfigRequest
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    distillation: dict[str, str] = dataclasses.field(default_factory=dict)
    validation_dataset: str | None = None
    mask_encoding: list[str] = dataclasses.field(default_factory=list)
    versions: dict[str, str | None] = dataclasses.field(default_factory=dict)


def read_run_metadata(workdir: Path) -> RunMetadata | None:
    """Returns the content of `run.json` in `workdir`, or None if that file does not exist.

    Raises:
        UsageError: If the file is corrupt or has a newer format.
    """
    path = workdir / RUN_FILE
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT_VERSION:
            raise UsageError(
                f"{workdir} has a newer format ({content['format']}) than this release supports "
                f"({FORMAT_VERSION}); upgrade saljax."
            )
        content = migrations.upgrade_run(content)
        content["request"] = ConfigRequest(**content["request"])
        return RunMetadata(
            **{field.name: content[field.name] for field in dataclasses.fields(RunMetadata)}
        )
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is corrupt ({error}); use a new workdir.") from error


def get_identity_fields(config: TrainingConfig) -> dict[str, Any]:
    """Returns the fields of `config` that affect the trained params, as JSON values by name."""
    fields = json.loads(json.dumps(get_fields(config)))
    return {name: value for name, value in fields.items() if name not in CHECKPOINT_FIELDS}


def read_same_run(
    workdir: Path, metadata: RunMetadata, config: TrainingConfig
) -> RunMetadata | None:
    """Returns the stored identity of the run that a command would resume.

    Args:
        workdir: Any directory.
        metadata: The identity of the requested run. Its `distillation` is ignored, because that
            depends on the split.
        config: The run's config.

    Returns:
        None if `workdir` contains another run, or none.
    """
    with contextlib.suppress(UsageError):  # `lock_workdir` reports an unreadable run.json.
        if stored := read_run_metadata(workdir):
            metadata = dataclasses.replace(metadata, distillation=stored.distillation)
            return None if _find_difference(stored, metadata, config) else stored
    return None


@contextlib.contextmanager
def lock_workdir(
    workdir: Path, metadata: RunMetadata, config: TrainingConfig, overwrite: bool
) -> Iterator[bool]:
    """Creates and locks a workdir for the duration of the `with` block. All hosts must call it.

    Nothing is deleted: see `delete_outputs`.

    Args:
        workdir: The directory to lock.
        metadata: The identity of the requested run.
        config: The run's config. Its class's defaults stand in for fields that an older run lacks.
        overwrite: Whether to accept outputs that do not belong to this run.

    Yields:
        Whether the workdir contains such outputs, which the run must replace.

    Raises:
        UsageError: If the workdir is locked or, without `overwrite`, contains another run or
            files that this run would replace.
    """
    has_other_outputs = False
    with hosts.synchronize_hosts():
        try:
            _check_same_run(workdir, metadata, config)
        except UsageError:
            if not overwrite:
                raise
            has_other_outputs = True
    with contextlib.ExitStack() as stack:
        with hosts.synchronize_hosts():
            if not has_other_outputs:
                _check_history_file(workdir)
            if hosts.join_job()[0] == 0:
                stack.enter_context(_acquire_lock(workdir))
        yield has_other_outputs


def _acquire_lock(workdir: Path) -> contextlib.AbstractContextManager:
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(workdir / _LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        message = f"{workdir} is in use by another run; stop that run, or use another workdir."
        raise UsageError(message) from None


def _check_history_file(workdir: Path) -> None:
    """Protects a user's `history.csv` in the workdir of a release that did not write that file."""
    path, stored = workdir / HISTORY_FILE, read_run_metadata(workdir)
    is_older_run = stored and "split_seed" not in stored.config
    if is_older_run and path.is_file() and not path.read_bytes().startswith(b"step,phase"):
        raise UsageError(f"Resuming would replace {path}, which saljax did not write; move it.")


def get_example_directory(
    workdir: Path, metadata: RunMetadata, split_ids: dict[str, list[str]]
) -> Path:
    """Returns the directory in `workdir` for the examples of the run `metadata` and `split_ids`."""
    identity = dataclasses.asdict(metadata) | {"split": split_ids, "request": None}
    digest = hashing.hash_bytes(json.dumps(identity, sort_keys=True).encode())[:16]
    return workdir / _EXAMPLES_DIRECTORY / digest


def delete_outputs(workdir: Path) -> None:
    """Deletes the outputs of an earlier run in the locked `workdir`, and preserves other files."""
    for path in _list_existing_outputs(workdir):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_run_metadata(
    workdir: Path, metadata: RunMetadata, config: TrainingConfig, split_ids: dict[str, list[str]]
) -> None:
    """Writes `run.json`, `config.json` and `split.json`. The workdir then rejects other runs.

    Args:
        workdir: The locked workdir.
        metadata: The content of `run.json`, which is not rewritten if it exists.
        config: The content of `config.json`.
        split_ids: The image ids under "training" and "validation".
    """
    if not (workdir / RUN_FILE).exists():
        content = dataclasses.asdict(metadata) | {"versions": get_package_versions()}
        files.write_json(workdir / RUN_FILE, {"format": FORMAT_VERSION, **content})
    files.write_json(workdir / "config.json", get_fields(config))
    files.write_json(workdir / SPLIT_FILE, split_ids)


def has_current_versions(versions: Mapping[str, str | None]) -> bool:
    """Returns whether digests that were traced under `versions` are comparable with new ones."""
    current_versions = get_package_versions()
    return all(versions.get(name) == current_versions[name] for name in _TRACING_PACKAGES)


def get_package_versions() -> dict[str, str | None]:
    """Returns the versions of Python and of the packages that affect a run, by name."""
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = {name: installed.get(name) for name in _RECORDED_PACKAGES}
    return versions | {"python": platform.python_version()}


def remove_prepared_examples(workdir: Path, keep: str | None = None) -> None:
    """Deletes directories of prepared examples, and preserves all other files.

    Args:
        workdir: The locked workdir.
        keep: The name of one example directory to preserve.
    """
    for directory in (workdir / _EXAMPLES_DIRECTORY).glob("*"):
        if directory.name != keep and _is_example_directory(directory):
            shutil.rmtree(directory)
    with contextlib.suppress(OSError):
        (workdir / _EXAMPLES_DIRECTORY).rmdir()


def _is_example_directory(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir() or not re.fullmatch("[0-9a-f]{16}", path.name):
        return False
    return all(re.fullmatch(r"\d+\.bin|\.saljax-.*\.partial", file.name) for file in path.iterdir())


def _list_existing_outputs(workdir: Path) -> list[Path]:
    """Returns the output paths that exist, except for empty directories."""
    paths = [workdir / name for name in _OUTPUT_NAMES if os.path.lexists(workdir / name)]
    return [path for path in paths if not path.is_dir() or any(path.iterdir())]


def _check_same_run(workdir: Path, requested: RunMetadata, config: TrainingConfig) -> None:
    """Raises `UsageError` if `workdir` contains another run, or outputs that no run wrote."""
    stored = read_run_metadata(workdir)
    if stored is None:
        paths = [*_list_existing_outputs(workdir), workdir / _LOCK_FILE]
        paths += (workdir / _EXAMPLES_DIRECTORY).glob("*")
        overwrite_guard.check_replaceable(paths, _is_example_directory)
    elif difference := _find_difference(stored, requested, config):
        raise UsageError(
            f"{workdir} contains a run with {difference}. To resume it, repeat its command; "
            f"to fine-tune its model, use a new workdir and --init={workdir}; "
            "to replace it, pass --overwrite."
        )
    elif any(digest != requested.code.get(name) for name, digest in stored.code.items()):
        _log.warning(
            "package versions changed since %s started; assuming that custom code is unchanged",
            workdir,
        )


def _find_difference(
    stored: RunMetadata, requested: RunMetadata, config: TrainingConfig
) -> str | None:
    """Returns a description of the first difference between two runs, or None for the same run."""
    default_fields = get_identity_fields(type(config)())
    stored_fields = migrations.add_missing_fields(stored.config, default_fields)
    comparisons: list[tuple[str, Any, Any]] = [
        ("method", stored.method, requested.method),
        ("dataset", stored.dataset, requested.dataset),
        ("validation_dataset", stored.validation_dataset, requested.validation_dataset),
        ("mask_encoding", stored.mask_encoding or requested.mask_encoding, requested.mask_encoding),
        *((name, value, requested.config.get(name)) for name, value in stored_fields.items()),
        ("init", stored.init, requested.init),
        *(
            (f"version of the files in {name}", digest, requested.distillation.get(name))
            for name, digest in stored.distillation.items()
        ),
    ]
    for name, stored_value, requested_value in comparisons:
        if stored_value != requested_value:
            if name in requested.config:
                return f"{name}={stored_value}, not {requested_value}"
            return f"another {name}"
    for name, stored_digest in ({"loss": "", "augmentation": ""} | stored.code).items():
        digest = requested.code.get(name, "")
        # Unchanged code can have another digest after an upgrade.
        if digest != stored_digest and (
            not (digest and stored_digest) or has_current_versions(stored.versions)
        ):
            return f"another {_CODE_DIGEST_LABELS.get(name, name)}"
    return None
