"""Uses saliency as a loss term: optimizes a smooth tint that moves a map to the image's left third.

python examples/own_loss_term.py IMAGE OUTPUT.png
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import saljax
from saljax import metrics


def optimize_tint(
    model: saljax.Model, image: jax.Array, target: jax.Array, steps: int = 30
) -> jax.Array:
    """Tints an image smoothly so that its saliency map approaches a target mask.

    Args:
        model: The saliency model to differentiate through.
        image: RGB floats [h, w, 3] in [0, 1].
        target: Booleans [h, w], where True is salient.
        steps: The number of Adam steps.

    Returns:
        The tinted image, floats [h, w, 3] in [0, 1].
    """
    optimizer = optax.adam(0.02)

    def apply_tint(tint: Any) -> jax.Array:
        return jnp.clip(image + jax.image.resize(tint, image.shape, "cubic"), 0, 1)

    def compute_loss(tint: Any, params: Any) -> jax.Array:
        saliency = model.apply(params, apply_tint(tint)[None])[0]
        return metrics.mae(saliency, target) + jnp.mean(tint**2)

    # The params are an argument, because a closure would compile them in as constants.
    @jax.jit
    def update_tint(tint: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(compute_loss)(tint, params), state)
        return optax.apply_updates(tint, updates), state

    tint = jnp.zeros((16, 16, 3))
    state = optimizer.init(tint)
    for _ in range(steps):
        tint, state = update_tint(tint, state, model.params)
    return apply_tint(tint)


if __name__ == "__main__":
    model = saljax.load(precision="float32")
    image = jnp.asarray(np.asarray(Image.open(sys.argv[1]).convert("RGB")) / 255)
    height, width, _ = image.shape
    target = jnp.zeros((height, width), bool).at[height // 4 : -height // 4, : width // 3].set(True)
    edited = optimize_tint(model, image, target)
    before, after = model.apply(model.params, jnp.stack([image, edited]))
    print(f"MAE to the mask: {metrics.mae(before, target):.3f} to {metrics.mae(after, target):.3f}")
    Image.fromarray(np.asarray(jnp.round(255 * edited), np.uint8)).save(sys.argv[2])
