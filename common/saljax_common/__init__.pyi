from .datasets import open_dataset as open_dataset
from .datasets.dataset import Dataset as Dataset
from .errors import (
    PictureError as PictureError,
    SaljaxError as SaljaxError,
    UsageError as UsageError,
)
from .metrics.host import (
    curves as curves,
    mae as mae,
    mean_scores as mean_scores,
    s_measure as s_measure,
    score as score,
    weighted_f as weighted_f,
)
from .superpixels import (
    adjacency as adjacency,
    on_border as on_border,
    region_centres as region_centres,
    region_histograms as region_histograms,
    region_means as region_means,
    region_medians as region_medians,
    slic as slic,
    to_lab as to_lab,
)
