"""Trains a custom U-Net, with BatchNorm and Dropout, then evaluates and exports it.

python examples/own_unet.py TRAINING_DATASET TEST_DATASET WORKDIR
"""

import logging
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import saljax
from saljax import metrics


class UNet(nn.Module):
    """A small U-Net.

    Attributes:
        widths: The number of channels at each resolution, from the finest to the coarsest.
    """

    widths: tuple[int, ...] = (16, 32, 64, 128)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """Predicts the logits of a batch.

        Args:
            x: RGB floats [batch, size, size, 3] in [0, 1].
            train: Whether to use batch statistics and dropout.

        Returns:
            Logits [batch, size, size, 1], where positive is salient.
        """

        def apply_block(x: jax.Array, width: int) -> jax.Array:
            x = nn.Conv(width, (3, 3), use_bias=False)(x)
            return nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))

        skips = []
        for width in self.widths[:-1]:
            skips.append(apply_block(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = nn.Dropout(0.1, deterministic=not train)(apply_block(x, self.widths[-1]))
        for skip in reversed(skips):
            x = jax.image.resize(x, (*skip.shape[:3], x.shape[3]), "bilinear")
            x = apply_block(jnp.concatenate([x, skip], axis=-1), skip.shape[3])
        return nn.Conv(1, (1, 1))(x)


def compute_loss(logits: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns cross-entropy plus 1 − S-measure for one image's `logits` and `mask`, both [h, w]."""
    cross_entropy = optax.sigmoid_binary_cross_entropy(logits, mask).mean()
    return cross_entropy + 1 - metrics.s_measure(jax.nn.sigmoid(logits), mask)


def main(
    training_dataset: str, test_dataset: str, workdir: str, size: int = 64, steps: int = 1000
) -> saljax.Result:
    """Trains the U-Net, exports it to ONNX and evaluates it. A second call resumes the run.

    `saljax.load(workdir, network=UNet())` loads the trained model later.

    Args:
        training_dataset: The directory of the dataset to train on.
        test_dataset: The directory of the dataset to evaluate on.
        workdir: The run's directory. The export goes in its onnx/.
        size: The height and width of the network's input.
        steps: The number of training steps.

    Returns:
        The metrics on `test_dataset`.
    """
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))
    model = saljax.train(
        UNet(),
        training_dataset,
        workdir,
        loss=compute_loss,
        optimizer=optimizer,
        size=size,
        steps=steps,
    )
    saljax.export(model, f"{workdir}/onnx", format="onnx")  # Requires the `onnx` extra.
    return saljax.evaluate(model, test_dataset)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("saljax").setLevel(logging.INFO)
    training_dataset, test_dataset, workdir = sys.argv[1:]
    print(main(training_dataset, test_dataset, workdir))
