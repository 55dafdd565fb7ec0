"""Writes one of each kind of file that saljax stores, through its commands and public names.

`format1_f85da25.zip` holds what `write_stored_files` wrote at commit f85da25. Do not regenerate it.
"""

import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import safetensors
from flax.traverse_util import flatten_dict

import deepshallow_jax
import saljax
from launch.dispatch import dispatch_command
from tests import toy

LOOP_FIELDS = {"steps": 4, "batch_size": 2, "checkpoint_every": 2, "validate_every": 2}
LOOP_FIELDS |= {"augment": False, "drawn_share": 0.0}
METRIC_NAMES = ["mae", "max_f", "mean_f", "adaptive_f", "weighted_f", "s_measure"]
METRIC_NAMES += ["max_e", "mean_e", "adaptive_e"]


def train_deepshallow():
    deepshallow_jax.register_backbone("one-layer", lambda config, dtype: toy.Backbone())
    fields = {"backbone": "one-layer", "pretrained": "", "size": 32}
    saljax.train("resnet18", "discs", "deepshallow", **fields, **LOOP_FIELDS)


def train_bsfe():
    fields = {"side": 6, "patch": 3, "stride": 1, "hidden": (4,), "patches": 4}
    saljax.train("compact", "discs", "bsfe", **fields, pretrain_epochs=1, **LOOP_FIELDS)


class CustomNetwork(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(1)(nn.BatchNorm(use_running_average=not train)(images))


def train_custom(**changes):
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    variables = {
        "params": {
            "BatchNorm_0": {"scale": ones, "bias": zeros},
            "Dense_0": {"kernel": ones[:, None] / 4, "bias": zeros[:1]},
        },
        "batch_stats": {"BatchNorm_0": {"mean": zeros, "var": ones}},
    }
    arguments = {"loss": optax.sigmoid_binary_cross_entropy, "optimizer": optax.adam(0.1)}
    arguments |= {"init": variables, "size": 16, **LOOP_FIELDS, **changes}
    saljax.train(CustomNetwork(), "discs", "custom", **arguments)


TRAIN_FUNCTIONS = {"deepshallow": train_deepshallow, "bsfe": train_bsfe, "custom": train_custom}


def run_predict(*flags):
    """Writes a map in each image format, and the boxes, to predictions/."""
    command = ["predict", "discs/images/00.png", "--model=rbd", "--output_dir=predictions", *flags]
    for output_flag in ("--output=map,boxes", "--format=jpg", "--format=webp"):
        assert dispatch_command([*command, output_flag]) == 0


def get_param_shapes():
    """Returns {model or preset: {param name: shape}}, with the names of weights.safetensors."""
    shapes = {}
    for path in Path(saljax.__file__).parent.glob("weights/*/weights.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            names = [name for name in list(file.keys()) if not name.endswith(":scale")]
            shapes[path.parent.name] = {name: file.get_slice(name).get_shape() for name in names}
    for preset in ("vit", "resnet50"):
        config = deepshallow_jax.PRESETS[preset]
        image = np.zeros((1, 56, 56, 3), np.float32)
        inputs = [image] if config.prior == "none" else [image, image[..., 0]]
        initialize = deepshallow_jax.DeepShallow(config).init
        params = jax.eval_shape(initialize, jax.random.key(0), *inputs)["params"]
        shapes[preset] = {name: list(x.shape) for name, x in flatten_dict(params, sep="/").items()}
    return shapes


def write_stored_files():
    """Writes the dataset discs/, and everything derived from it, in the current directory."""
    toy.write_disc_dataset(Path("discs"), 4)
    for train_model in TRAIN_FUNCTIONS.values():
        train_model()
    saljax.export("deepshallow", "exported", int8=True)
    methods = {"rbd": saljax.load("rbd"), "masks": "discs/masks"}
    saljax.compare(methods, ["discs"], output_dir="scores")
    run_predict()
    assert dispatch_command(["tfds", "discs", "--data_dir=tfds"]) == 0
    Path("param_shapes.json").write_text(json.dumps(get_param_shapes()))
