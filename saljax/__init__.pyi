import saljax_common

from . import metrics as metrics
from .evaluation.api import compare as compare, evaluate as evaluate
from .exporting import export as export
from .loading import (
    Model as Model,
    explain as explain,
    from_network as from_network,
    load as load,
    load_weights as load_weights,
)
from .profiling.api import profile as profile
from .pruning import prune as prune
from .registry import MODELS as MODELS
from .rendering.arrays import (
    boxes as boxes,
    correct as correct,
    cutout as cutout,
    mask as mask,
    overlay as overlay,
    refine as refine,
    thumbnail as thumbnail,
)
from .scoring.metric_registry import register_metric as register_metric
from .scoring.result import Result as Result
from .server.application import create_app as create_app
from .training import (
    register_augmentation as register_augmentation,
    register_loss as register_loss,
    train as train,
)
from .video.job import predict_video as predict_video

# Assignments, because lazy_loader accepts only relative imports in a stub.
Dataset = saljax_common.Dataset
PictureError = saljax_common.PictureError
SaljaxError = saljax_common.SaljaxError
UsageError = saljax_common.UsageError
adjacency = saljax_common.adjacency
curves = saljax_common.curves
mae = saljax_common.mae
mean_scores = saljax_common.mean_scores
on_border = saljax_common.on_border
open_dataset = saljax_common.open_dataset
region_centres = saljax_common.region_centres
region_histograms = saljax_common.region_histograms
region_means = saljax_common.region_means
region_medians = saljax_common.region_medians
s_measure = saljax_common.s_measure
score = saljax_common.score
slic = saljax_common.slic
to_lab = saljax_common.to_lab
weighted_f = saljax_common.weighted_f
