"""SLIC superpixels, their statistics and their adjacency graph."""

from saljax_common.superpixels.color import check_rgb, lab_planes, to_lab
from saljax_common.superpixels.regions import (
    adjacency,
    on_border,
    region_centres,
    region_histograms,
    region_means,
    region_medians,
)
from saljax_common.superpixels.segment import segment_lab_planes, slic
