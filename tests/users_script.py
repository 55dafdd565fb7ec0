# mypy: warn-unused-ignores
"""A user script that is type-checked but never run. Each `ignore` marks an expected type error."""

from typing import assert_type

import flax.linen as nn
import jax
import numpy as np
import optax

import bsfe_jax
import deepshallow_jax
import saljax
from saljax import metrics

model = assert_type(saljax.load("bsfe", size=224), saljax.Model)
saliency = assert_type(model("cat.jpg"), np.ndarray)
example = saljax.open_dataset("my_masks")[0]
maps = assert_type(model.apply(model.params, example["image"][None]), jax.Array)
assert_type(metrics.f_measure(maps[0], example["mask"], threshold=0.5), jax.Array)
assert_type(saljax.metrics.s_measure(saliency, example["mask"]), jax.Array)
assert_type(saljax.score(saliency, example["mask"])["mae"], float)
assert_type(saljax.cutout("cat.jpg", saliency), np.ndarray)
assert_type(saljax.evaluate(saljax.Model.from_function(deepshallow_jax.rbd), "x"), saljax.Result)
assert_type(saljax.train(bsfe_jax.PRESETS["compact"], "my_masks", "run", steps=2), saljax.Model)
trained_model = saljax.train(nn.Dense(1), "x", "run", loss=metrics.mae, optimizer=optax.adam(1e-3))
saljax.export(trained_model, "out", format="onnx")

saljax.load(size="large")  # type: ignore[arg-type]
saljax.lode()  # type: ignore[attr-defined]
saljax.train(3, "my_masks", "run")  # type: ignore[arg-type]
metrics.mae(saliency)  # type: ignore[call-arg]
model.apply(model.params, "cat.jpg")  # type: ignore[arg-type]
deepshallow_jax.rbd(example["image"], sigma=1)  # type: ignore[call-arg]
