from . import (
    config as config,
    host_stages as host_stages,
    lora as lora,
    model as model,
    training as training,
)
from .background_detection import rbd as rbd
from .config import (
    PRESETS as PRESETS,
    DeepShallowConfig as DeepShallowConfig,
    NetworkConfig as NetworkConfig,
)
from .decoder import Decoder as Decoder, TokenHead as TokenHead
from .network import DeepShallow as DeepShallow, predict as predict, saliency_loss as saliency_loss
from .pretrained import grow_resnet50 as grow_resnet50, import_backbone as import_backbone
from .registry import register_backbone as register_backbone, register_prior as register_prior
from .resnet import AtrousResNet as AtrousResNet
from .shallow import AtrousHead as AtrousHead, ShallowNet as ShallowNet
from .superpixel_fusion import mssf as mssf, mssf_scales as mssf_scales
from .vit import Dinov2 as Dinov2
