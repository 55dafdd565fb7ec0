"""The Python entry point for training."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from saljax import custom, registry
from saljax.loading import ModelName, load, read_stored_model
from saljax.matting import config as matting
from saljax.methods import METHODS, TrainableMethod, make_custom_method
from saljax_common.config import override_config
from saljax_common.datasets import Dataset, open_dataset
from saljax_common.errors import UsageError
from saljax_common.inference.model import Model
from saljax_common.runtime import files, hosts
from saljax_common.training import components
from saljax_common.training.components import (
    AugmentFunction,
    LossFunction,
    TaskOptions,
    register_augmentation as register_augmentation,
    register_loss as register_loss,
)
from saljax_common.training.config import TrainingConfig
from saljax_common.training.distillation import Teacher
from saljax_common.training.recipes import resolve_config, resolve_resumed_config
from saljax_common.training.splits import DatasetUnion
from saljax_common.training.workdir import get_identity_fields, read_run_metadata

if TYPE_CHECKING:
    import optax

    from saljax.custom.network import Network
    from saljax_common.training.task import Task

PathArgument = str | os.PathLike[str]
DatasetSource = Any
"""Whatever `open_dataset` accepts."""


def _make_matting_task(config: matting.MattingConfig, options: TaskOptions) -> "Task":
    from saljax.matting.training import make_task

    if options.loss or options.augment:
        raise UsageError("The matting network takes no custom loss or augmentation.")
    return make_task(config)


def _restore_matting_params(*arguments: Any) -> Any:
    from saljax.matting.training import restore_params

    return restore_params(*arguments)


_MATTING_METHOD = TrainableMethod(
    matting.MattingConfig,
    matting.PRESETS,
    lambda config: config,
    _make_matting_task,
    restore_params=_restore_matting_params,
)
TRAINABLE_METHODS: dict[str, TrainableMethod] = {**METHODS, matting.METHOD: _MATTING_METHOD}


def train(
    config: "TrainingConfig | PathArgument | Network | None",
    dataset: DatasetSource,
    workdir: PathArgument,
    *,
    validation_dataset: DatasetSource | None = None,
    mask_encoding: str = "auto",
    init: ModelName | Mapping[str, Any] | None = None,
    method: str | None = None,
    loss: LossFunction | str | None = None,
    augment: AugmentFunction | bool | None = None,
    optimizer: "optax.GradientTransformation | str | None" = None,
    overwrite: bool = False,
    **changes: Any,
) -> Model:
    """Trains a model, or resumes the run in `workdir`.

    Args:
        config: A `DeepShallowConfig` or `BsfeConfig`, a preset's name, the path of a JSON file, or
            a custom Flax module from images [B, size, size, 3] in [0, 1] to logits. None selects
            the method's first preset or, with `init`, a short fine-tuning config for that model.
        dataset: A directory of images and masks, "tfds:NAME", an open dataset, a Grain source or
            a sequence of image and mask pairs; or a list of such datasets, which are concatenated.
        workdir: The directory for the run's checkpoints, logs and models.
        validation_dataset: One dataset to validate on. By default it is a fraction of `dataset`.
        mask_encoding: Which mask values are salient, as for `open_dataset`.
        init: The name or directory of the initial model, or a custom Linen network's variables.
        method: "deepshallow" or "bsfe". By default it is inferred from `config` or `init`.
        loss: A function of one image's logits and mask, both [size, size], or its registered name.
        augment: A function from a random key, one image and its mask to a new image and mask, or
            whether to apply the method's augmentation.
        optimizer: For a custom network, an optax optimizer. Otherwise, the config field's value.
        overwrite: Whether to restart in a workdir that contains another run or other files.
        **changes: Config fields to override, such as `steps=500`.

    Returns:
        The model with the lowest validation MAE.

    Raises:
        UsageError: If an argument is invalid, or `workdir` is locked or contains another run.
        SaljaxError: If a file is unreadable or the loss is not finite, or on SIGTERM, after a
            checkpoint is saved.

    >>> import flax.linen as nn, optax, saljax
    >>> changes = {"size": 16, "steps": 2, "batch_size": 2, "augment": False}
    >>> network = nn.Conv(1, (3, 3))
    >>> model = saljax.train(network, "my_masks", "run", optimizer=optax.sgd(0.1), **changes)
    >>> model("cat.jpg").shape
    (300, 451)
    """
    methods: Mapping[str, TrainableMethod] = METHODS
    network = None
    if not isinstance(config, TrainingConfig | str | os.PathLike | None):
        variables, init = (init, None) if isinstance(init, Mapping) else (None, init)
        network, config, method = config, None, method or custom.config.METHOD
        custom_method = make_custom_method(network, optimizer=optimizer, variables=variables)
        methods = {custom.config.METHOD: custom_method}
    elif not isinstance(optimizer, str | None) or isinstance(init, Mapping):
        raise UsageError(
            "An optax optimizer and init variables require a custom Flax network, as in "
            "saljax.train(UNet(), dataset, workdir, optimizer=...); otherwise, set config fields."
        )
    elif optimizer:
        changes["optimizer"] = optimizer
    if isinstance(loss, str):
        changes["loss"], loss = loss, None
    if augment is not None and not callable(augment):
        changes["augment"], augment = augment, None
    is_concatenation = isinstance(dataset, list | tuple) and any(map(_is_dataset, dataset[:1]))
    with hosts.synchronize_hosts():
        sources = dataset if is_concatenation else [dataset]
        datasets = [open_dataset(source, mask_encoding=mask_encoding) for source in sources]
        if validation_dataset is not None:
            validation_dataset = open_dataset(validation_dataset, mask_encoding=mask_encoding)
    arguments: Any = config, datasets, workdir, init, method, changes, overwrite, methods
    train_method(*arguments, validation_dataset, TaskOptions(loss, augment))  # type: ignore
    return load(files.to_local_path(workdir), network=network)


def _is_dataset(value: Any) -> bool:
    """Returns whether a list's first item `value` is a dataset, rather than an image-mask pair."""
    if isinstance(value, list | tuple):
        return not value or isinstance(value[0], list | tuple | Mapping)
    return not isinstance(value, Mapping)


def train_method(
    config: TrainingConfig | PathArgument | None,
    datasets: Sequence[Dataset],
    workdir: PathArgument,
    init: ModelName | None,
    method: str | None,
    changes: Mapping[str, Any],
    overwrite: bool = False,
    methods: Mapping[str, TrainableMethod] = TRAINABLE_METHODS,
    validation_dataset: Dataset | None = None,
    options: TaskOptions = components.DEFAULT_OPTIONS,
) -> None:
    """Resolves the method, config and initial model, and runs training without loading the result.

    Args:
        config: A config, a preset's name, the path of a JSON file, or None; see `train`.
        datasets: The training datasets.
        workdir: The directory for the run's checkpoints, logs and models.
        init: The name or directory of the initial model, if any.
        method: A key of `methods`, or None to infer it from `config` or `init`.
        changes: Values that override those of `config`, by field name.
        overwrite: Whether to restart in a workdir that contains another run or other files.
        methods: The available methods, by name.
        validation_dataset: The validation split, if it is not a fraction of `datasets`.
        options: A loss and an augmentation, which replace those that the config names.

    Raises:
        UsageError: If an argument is invalid, or `workdir` is locked or contains another run.
        SaljaxError: If training fails or is terminated; see `train`.
    """
    with hosts.synchronize_hosts():
        workdir = files.to_local_path(workdir)
        if init in registry.MODELS and Path(str(init)).resolve() == workdir.resolve():
            init = f"{registry.BUNDLED_PREFIX}{init}"  # A workdir cannot be its own initial model.
        init_model = read_stored_model(init) if init else None
        init_method = init_model.method if init_model else None
        if init_method == custom.config.METHOD and init_method not in methods:
            raise UsageError(f"init={init} is a custom network; pass its module to saljax.train.")
        method = method or _infer_method(config) or init_method or "deepshallow"
        if method not in methods:
            raise UsageError(f"method must be one of {', '.join(methods)}, got {method!r}.")
        if init_model and init_method != method:
            raise UsageError(
                f"init={init} is a {init_method} model; it cannot start a {method} run."
            )
        trainable = methods[method]
        presets = trainable.presets
        if init_model:
            init_config = override_config(trainable.config_class(), init_model.config)
            presets = {"fine-tune": trainable.make_fine_tuning_config(init_config), **presets}
        if not isinstance(config, TrainingConfig):
            config = os.fspath(config or next(iter(presets)))
        config, request = resolve_config(config, changes, presets, registry.get_bundled_name(init))
        if init_model and "split_seed" not in request.fields:
            config = dataclasses.replace(config, split_seed=init_config.split_seed)
        fingerprint, stored = DatasetUnion(datasets).compute_fingerprint(), None
        with contextlib.suppress(UsageError):  # `lock_workdir` reports an unreadable run.json.
            stored = read_run_metadata(workdir)
        if stored and stored.method == method and stored.dataset == fingerprint:
            resumed_config = resolve_resumed_config(
                config, request, presets, stored.config, stored.request
            )
            is_same_config = stored.config.items() <= get_identity_fields(resumed_config).items()
            if is_same_config or not overwrite:
                config = resumed_config
            is_same_bundled_init = request.shipped_init == (stored.request.shipped_init or "")
            if init_model and stored.init and is_same_bundled_init:
                # A later release can bundle retrained params under the same name.
                init_model = dataclasses.replace(init_model, checksum=stored.init)
        teacher = _make_lazy_teacher(config, is_new_run=stored is None)
        options = TaskOptions(
            components.get_loss(config.loss) if options.loss is None else options.loss,
            options.augment or components.get_augmentation(config.augmentation),
            any(dataset.mask_encoding == "soft" for dataset in datasets),
        )

    from saljax_common.training import loop

    with jax.enable_x64(False):  # The digests of custom code would depend on it.
        task = trainable.make_task(config, options)
    loop.run_training(
        task,
        datasets,
        workdir,
        init_model,
        teacher,
        request,
        overwrite,
        validation_dataset,
        lambda params: trainable.restore_params(init_config, params, task.config),
    )


def _make_lazy_teacher(config: TrainingConfig, is_new_run: bool) -> Teacher | None:
    """Returns the model `config.teacher`. A resumed run loads it only to prepare an example."""
    if not config.teacher or config.teacher_maps:
        return None
    load_teacher = functools.cache(lambda: load(config.teacher, size=config.teacher_size or None))
    if is_new_run:
        load_teacher()
    lock = threading.Lock()

    def predict_map(rgb: Any) -> Any:
        with lock:
            model = load_teacher()
        return model(rgb)

    return predict_map


def _infer_method(config: object) -> str | None:
    """Returns the method of a config object, or the first method with a preset named `config`."""
    for name, method in METHODS.items():
        if isinstance(config, method.config_class) or config in list(method.presets):
            return name
    return None
