"""Trains saljax's modules with `jax.pmap` and `jax.grad`, without saljax's training loop.

XLA_FLAGS=--xla_force_host_platform_device_count=4 python examples/own_pmap.py
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import bsfe_jax
import deepshallow_jax

DEVICE_COUNT = jax.local_device_count()


def run_gradient_descent(
    loss_function: Callable, params: Any, batch: Any, learning_rate: float
) -> tuple[float, float]:
    """Runs 30 steps of data-parallel gradient descent.

    Args:
        loss_function: Maps the params and one device's shard of `batch` to a scalar loss.
        params: The initial params.
        batch: An array whose first axis has one shard for each device.
        learning_rate: The step size.

    Returns:
        The loss at the first step and at the last.
    """

    @functools.partial(jax.pmap, axis_name="devices", in_axes=(None, 0), out_axes=None)
    def train_step(params: Any, batch: Any) -> tuple[Any, jax.Array]:
        loss, grads = jax.lax.pmean(jax.value_and_grad(loss_function)(params, batch), "devices")
        return jax.tree.map(lambda param, grad: param - learning_rate * grad, params, grads), loss

    losses = []
    for _ in range(30):
        params, loss = train_step(params, batch)
        losses.append(float(loss))
    return losses[0], losses[-1]


def main() -> dict[str, tuple[float, float]]:
    """Trains the shallow net to threshold its prior, and an autoencoder to reconstruct its input.

    Returns:
        The first and the last loss of each, by name.
    """
    key = jax.random.key(0)
    priors = jax.random.uniform(key, (DEVICE_COUNT, 2, 16, 16))
    shallow = deepshallow_jax.ShallowNet()

    def compute_fusion_loss(params: Any, prior: jax.Array) -> jax.Array:
        logits: Any = shallow.apply(params, jnp.zeros_like(prior), prior)
        return jax.vmap(deepshallow_jax.saliency_loss)(logits, jnp.round(prior)).mean()

    def compute_reconstruction_loss(stack: Any, vectors: jax.Array) -> jax.Array:
        return bsfe_jax.reconstruction_loss(stack, vectors, vectors).mean()

    vectors = jax.random.uniform(key, (DEVICE_COUNT, 8, 20)) ** 4
    shallow_params = shallow.init(key, priors[0], priors[0])
    stack = bsfe_jax.init(key, (20, 10))
    return {
        "shallow net": run_gradient_descent(compute_fusion_loss, shallow_params, priors, 0.5),
        "autoencoder": run_gradient_descent(compute_reconstruction_loss, stack, vectors, 0.1),
    }


if __name__ == "__main__":
    for name, (first_loss, last_loss) in main().items():
        print(f"{name}: loss {first_loss:.3f} to {last_loss:.3f}")
