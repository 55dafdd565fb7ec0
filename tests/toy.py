"""Minimal test doubles: a dataset of discs, a backbone, and a task that trains in milliseconds.

`python -m tests.toy DATASET WORKDIR [FIELD=VALUE ...]` trains that task.
"""

import dataclasses
import logging
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

from saljax_common import imaging
from saljax_common.config import override_config
from saljax_common.datasets import open_dataset
from saljax_common.runtime import hosts
from saljax_common.training import loop
from saljax_common.training.config import TrainingConfig
from saljax_common.training.task import Phase, Task


def write_disc_dataset(directory, count=12, seed=0):
    """Writes `count` images of a red disc on dark noise, and their masks. Returns `directory`."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:40, :48]
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        mask = np.hypot(y - rng.integers(12, 28), x - rng.integers(12, 36)) < rng.integers(7, 12)
        rgb = rng.integers(0, 90, (40, 48, 3)) + mask[..., None] * [160, 40, 0]
        Image.fromarray(rgb.astype(np.uint8)).save(directory / "images" / f"{index:02}.png")
        Image.fromarray(mask).save(directory / "masks" / f"{index:02}.png")
    return directory


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, image, keys=None):
        return nn.relu(nn.Conv(8, (4, 4), 4)(image))


@dataclasses.dataclass(frozen=True)
class Config(TrainingConfig):
    steps: int = 12
    batch_size: int = 5
    validate_every: int = 4
    checkpoint_every: int = 3
    validation_fraction: float = 0.25
    learning_rate: float = 0.5


def make_task(config, on_prepare=lambda: None):
    """Returns per-pixel logistic regression that trains the bias first, and then all params."""

    def init_params(key):
        return {"layer": {"kernel": jax.random.normal(key, (3,)), "bias": jnp.zeros(())}}

    def compute_logits(params, examples):
        return jnp.dot(examples[..., :3] / 255, params["layer"]["kernel"]) + params["layer"]["bias"]

    def compute_metrics(params, examples, keys):
        noise = jax.vmap(lambda key: jax.random.normal(key, (8, 8)))(keys)
        logits, masks = compute_logits(params, examples) + 0.1 * noise, examples[..., 3] > 127
        losses = optax.sigmoid_binary_cross_entropy(logits, masks.astype(jnp.float32))
        return {"loss": losses.mean((1, 2)), "accuracy": ((logits > 0) == masks).mean((1, 2))}

    def predict_batch(params, examples):
        return jax.nn.sigmoid(compute_logits(params, examples)), examples[..., 3] / 255

    def prepare_example(rgb, mask):
        on_prepare()
        return np.dstack([imaging.resize_image(array, (8, 8)) for array in (rgb, mask)])

    optimizer, bias_steps = optax.sgd(config.learning_rate, momentum=0.9), config.steps // 4
    bias_phase = Phase(
        "bias",
        bias_steps,
        compute_metrics,
        optimizer,
        runs_validation=False,
        is_trainable=lambda path: "bias" in path,
    )
    phases = [bias_phase, Phase("all", config.steps - bias_steps, compute_metrics, optimizer)]
    return Task("toy", config, prepare_example, init_params, phases, predict_batch)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("saljax").setLevel(logging.INFO)
    hosts.join_job()
    config = override_config(Config(), dict(change.split("=") for change in sys.argv[3:]))
    loop.run_training(make_task(config), open_dataset(sys.argv[1]), Path(sys.argv[2]))
