"""The training config of the matting network."""

import dataclasses

from saljax_common.config import NonNegativeInt, PositiveFloat, PositiveInt
from saljax_common.training.config import BatchSize, SyntheticFraction, TrainingConfig, name_presets

METHOD = "matting"
CONTEXT_LAYERS = ("context_down", "context_up")
"""The layers that read the context features. With zero params, they do not change the output."""


@dataclasses.dataclass(frozen=True)
class MattingConfig(TrainingConfig):
    """Training settings.

    Attributes:
        coarse_model: The saliency model whose maps the network learns to correct.
        learning_rate: The peak learning rate of Muon, which trains the kernels.
        context_features: Whether the network has the inputs that describe a pixel's surroundings,
            such as its depth inside a confident region of the coarse map.
    """

    steps: PositiveInt = 12_000
    batch_size: BatchSize = 8
    drawn_share: SyntheticFraction = 0.72
    max_training_images: NonNegativeInt = 600
    max_validation_images: NonNegativeInt = 24
    validate_every: PositiveInt = 1000
    checkpoint_every: PositiveInt = 500
    coarse_model: str = "shipped:deepshallow-vit"
    learning_rate: PositiveFloat = 8e-3
    context_features: bool = False


PRESETS = name_presets({"matting": MattingConfig(context_features=True, drawn_share=0.9)})
