import re

import jax
import numpy as np
from skimage import data

import saljax


def test_cpu_multiplies_in_bfloat16_and_accumulates_in_float32():
    model = saljax.load(precision="bfloat16", size=28)
    lowered = jax.jit(model.apply).lower(model.params, np.zeros((1, 32, 32, 3), np.uint8))
    pattern = r"(dot_general|convolution).*: \(tensor<\S*x(\w+)>.*x(\w+)>\n"
    operations = re.findall(pattern, lowered.as_text())
    assert ("dot_general", "bf16", "f32") in operations
    assert {result_dtype for _, _, result_dtype in operations} == {"f32"}


def test_bfloat16_map_is_close_to_float32_map():
    bfloat16_map = saljax.load(precision="bfloat16")(data.chelsea())
    float32_map = saljax.load(precision="float32")(data.chelsea())
    assert 0 < np.abs(bfloat16_map - float32_map).mean() < 0.002
