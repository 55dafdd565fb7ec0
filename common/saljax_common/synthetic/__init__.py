"""Synthetic samples with exact alpha, for what photo datasets lack: logos, line art, cartoons."""

from saljax_common.synthetic.canvas import ImageSampler
from saljax_common.synthetic.composites import draw_composite, draw_product
from saljax_common.synthetic.motion import apply_motion_blur
from saljax_common.synthetic.samples import OBJECT_KINDS, SyntheticSample, draw_sample
