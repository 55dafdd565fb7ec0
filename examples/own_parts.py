"""Trains Deep-Shallow with a custom backbone and a custom prior, then reloads and evaluates it.

python examples/own_parts.py DATASET WORKDIR
"""

import sys

import flax.linen as nn
import jax
import numpy as np

import deepshallow_jax
import saljax


class SmallBackbone(nn.Module):
    """A backbone of two strided convolutions."""

    @nn.compact
    def __call__(self, images: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        """Returns features [batch, h / 8, w / 8, 32] of normalized `images`, ignoring `keys`."""
        hidden = nn.relu(nn.Conv(16, (4, 4), 4)(images))
        return nn.relu(nn.Conv(32, (3, 3), 2)(hidden))


def compute_color_contrast(rgb: np.ndarray) -> np.ndarray:
    """Returns each pixel's distance from the median color of `rgb`, scaled to [0, 1]."""
    distance = np.linalg.norm(rgb - np.median(rgb, axis=(0, 1)), axis=-1)
    return distance / max(distance.max(), 1)


def main(dataset: str, workdir: str) -> saljax.Result:
    """Trains on the directory `dataset` in `workdir`, and returns the metrics on that dataset."""
    # A model directory stores only these names, so a program that loads it registers them too.
    deepshallow_jax.register_backbone("small", lambda config, dtype: SmallBackbone())
    deepshallow_jax.register_prior("contrast", compute_color_contrast)
    config = deepshallow_jax.DeepShallowConfig(
        backbone="small",
        pretrained="",
        shallow="paper",
        prior="contrast",
        size=48,
        steps=60,
        batch_size=4,
        head_learning_rate=0.01,
    )
    saljax.train(config, dataset, workdir=workdir)
    return saljax.evaluate(saljax.load(workdir), dataset)  # In practice, use a test dataset.


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
