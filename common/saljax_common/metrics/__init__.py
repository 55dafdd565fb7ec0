"""The standard metrics of salient object detection, as functions of a map and a mask."""

from saljax_common.metrics.host import curves, mae, mean_scores, s_measure, score, weighted_f
from saljax_common.metrics.names import METRIC_NAMES, PROTOCOLS
