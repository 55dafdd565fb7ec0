"""The settings for training a custom network."""

import dataclasses
from typing import Annotated

from annotated_types import Interval

from deepshallow_jax.config import MAX_SIZE
from saljax_common.config import NonNegativeFloat, override_config
from saljax_common.inference.model import LoadOptions
from saljax_common.training.config import TrainingConfig

METHOD = "own"


@dataclasses.dataclass(frozen=True)
class CustomConfig(TrainingConfig):
    """The keyword arguments of `saljax.train` for a custom network.

    Attributes:
        size: The height and width of the network's input images.
        augment: Whether to apply Deep-Shallow's augmentation.
        learning_rate: AdamW's peak learning rate, if no optimizer is given.
    """

    size: Annotated[int, Interval(ge=8, le=MAX_SIZE)] = 128
    augment: bool = True
    learning_rate: NonNegativeFloat = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = self.precision != "bfloat16"
        self._check_field("precision", is_valid, "be left to the network's own dtype")


def make_fine_tuning_config(config: CustomConfig) -> CustomConfig:
    """Returns the default config with the `size` of a trained model's `config`."""
    return CustomConfig(size=config.size)


def apply_load_options(config: CustomConfig, options: LoadOptions) -> CustomConfig:
    """Returns a trained model's `config` with the size in `options`, if it has one."""
    return config if options.size is None else override_config(config, {"size": options.size})
