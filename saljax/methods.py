"""The method registry: the functions that `load`, `train` and `explain` call for each method."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import bsfe_jax
import deepshallow_jax
from saljax import custom
from saljax_common.config import override_config
from saljax_common.errors import UsageError
from saljax_common.inference.model import LoadOptions, Panel, Stage
from saljax_common.serialization import StoredModel
from saljax_common.training.config import TrainingConfig

if TYPE_CHECKING:
    from saljax_common.training.components import TaskOptions
    from saljax_common.training.task import Task


@dataclasses.dataclass(frozen=True)
class TrainableMethod[Config: TrainingConfig]:
    """Holds the functions that `train` calls for a method.

    Attributes:
        config_class: The method's config dataclass.
        presets: Configs by name. The first is the default.
        make_fine_tuning_config: Maps a trained model's config to that of a short fine-tuning run.
        make_task: Maps a config and `TaskOptions` to the `Task` that the training loop runs.
        restore_params: Maps a stored model's config and params, and the config of the network that
            will use them, to that network's params.
    """

    config_class: type[Config]
    presets: Mapping[str, Config]
    make_fine_tuning_config: Callable[[Config], Config]
    make_task: Callable[[Config, "TaskOptions"], "Task"]
    restore_params: Callable[[Config, Any, Config], Any] = dataclasses.field(
        default=lambda stored_config, stored_params, config: stored_params, kw_only=True
    )


@dataclasses.dataclass(frozen=True)
class Method[Config: TrainingConfig](TrainableMethod[Config]):
    """Adds the inference functions of a method whose trained params form a saliency model.

    Attributes:
        apply_load_options: Maps a config and the options of `load` to the config to run with.
        build_stages: Maps a config, params and those options to a model's stages.
        build_panels: Maps an image's final state to the rows of panels that `explain` draws.
        hash_custom_code: Maps a config and params to a digest of the custom code that they use.
        get_refinement_builder: Maps a config and options to `Model.make_refinement_stages`.
        get_inference_config: Maps a stored config to that of the network that predicts.
    """

    apply_load_options: Callable[[Config, LoadOptions], Config]
    build_stages: Callable[[Config, Any, LoadOptions], tuple[Stage, ...]]
    build_panels: Callable[[Any], Sequence[Sequence[Panel]]]
    hash_custom_code: Callable[[Config, Any], str] = lambda config, params: ""
    get_refinement_builder: Callable[[Config, LoadOptions], Any] = lambda config, options: None
    get_inference_config: Callable[[Config], Config] = lambda config: config


# The lambdas defer importing a method's networks until it is used.
DEEPSHALLOW = Method(
    deepshallow_jax.DeepShallowConfig,
    deepshallow_jax.PRESETS,
    deepshallow_jax.config.make_fine_tuning_config,
    lambda config, options: deepshallow_jax.training.make_task(config, options),
    deepshallow_jax.config.apply_load_options,
    lambda config, params, options: deepshallow_jax.model.build_stages(config, params, options),
    lambda state: deepshallow_jax.host_stages.build_panels(state),
    lambda config, params: deepshallow_jax.model.hash_registered_code(config, params),
    lambda config, options: deepshallow_jax.model.get_refinement_builder(config, options),
    lambda config: dataclasses.replace(config, lora_rank=0),
    restore_params=lambda *arguments: deepshallow_jax.lora.restore_params(*arguments),
)
BSFE = Method(
    bsfe_jax.BsfeConfig,
    bsfe_jax.PRESETS,
    bsfe_jax.config.make_fine_tuning_config,
    lambda config, options: bsfe_jax.training.make_task(config, options),
    lambda config, options: config,
    lambda config, params, options: bsfe_jax.model.build_stages(config, params, options.precision),
    lambda state: bsfe_jax.model.panels(state),
)
METHODS: dict[str, Method] = {"deepshallow": DEEPSHALLOW, "bsfe": BSFE}


def make_custom_method(network: Any, **arguments: Any) -> Method:
    """Creates the method for a custom Flax network.

    Args:
        network: The Linen or NNX module.
        **arguments: The optimizer and initial variables for `custom.training.make_task`.

    Returns:
        A method whose config class is `CustomConfig`.
    """
    return Method(
        custom.config.CustomConfig,
        {"default": custom.config.CustomConfig()},
        custom.config.make_fine_tuning_config,
        lambda config, options: custom.training.make_task(config, network, options, **arguments),
        custom.config.apply_load_options,
        lambda config, params, options: custom.network.build_stages(network, params, config.size),
        DEEPSHALLOW.build_panels,
        lambda config, params: custom.network.hash_network(network, params, config.size),
    )


def get_method(stored: StoredModel, network: Any = None) -> Method:
    """Returns the method that runs a stored model.

    Args:
        stored: The content of a model directory.
        network: The Flax module of a custom model, whose directory stores no code.

    Raises:
        UsageError: If the method is unknown or is not a saliency method, or `network` is missing
            or different for a custom model, or is given for any other model.
    """
    if stored.method == custom.config.METHOD and network is None:
        raise UsageError(
            "This model is a custom network, and its directory stores no code. Load it in "
            "Python with saljax.load(DIRECTORY, network=YourNetwork())."
        )
    if stored.method != custom.config.METHOD and network is not None:
        raise UsageError(f"This is a {stored.method} model, which takes no network=.")
    if network is not None:
        custom.network.check_same_network(network, stored)
    return _find_method(stored, network)


def parse_stored_config(stored: StoredModel) -> Any:
    """Returns a stored model's config as its method's config dataclass.

    Args:
        stored: The content of a model directory.

    Raises:
        UsageError: If the method or a config field is unknown, or a value is invalid.
    """
    return override_config(_find_method(stored).config_class(), stored.config)


def restore_for_inference(stored: StoredModel) -> tuple[Any, dict[str, Any]]:
    """Returns the config and the complete params with which a stored model predicts.

    Args:
        stored: The content of a model directory. LoRA adapters are merged into their backbone.

    Raises:
        UsageError: If the method is unknown, or a LoRA model's backbone cannot be read.
    """
    method, stored_config = _find_method(stored), parse_stored_config(stored)
    config = method.get_inference_config(stored_config)
    return config, method.restore_params(stored_config, stored.params, config)


def _find_method(stored: StoredModel, network: Any = None) -> Method:
    methods = METHODS | {custom.config.METHOD: make_custom_method(network)}
    if stored.method == "matting":
        raise UsageError("This is a matting network, which refines maps: choose a saliency model.")
    if stored.method not in methods:
        raise UsageError(f"This release has no method {stored.method!r}: upgrade saljax.")
    return methods[stored.method]
