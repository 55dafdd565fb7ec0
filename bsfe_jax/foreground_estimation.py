"""Foreground estimation with FE-SAE (Yan et al., section 2.2, equations 2 and 3)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bsfe_jax import autoencoder
from bsfe_jax.config import DEFAULT_FOREGROUND, ForegroundConfig


def train_fe_sae(
    key: PRNGKeyArray,
    seeds: Float[Array, "seeds bins"],
    is_sample: Bool[Array, " seeds"] | None = None,
    config: ForegroundConfig = DEFAULT_FOREGROUND,
) -> list[autoencoder.Layer]:
    """Pretrains and fine-tunes an FE-SAE on the histograms of background seeds.

    Args:
        key: The random key of the initial params.
        seeds: The histograms, floats [seeds, bins] in [0, 1].
        is_sample: bool [seeds], False for padding rows. None means no padding.
        config: The `fe_*` settings. The default widths, epochs and learning rates are those of
            section 3.1 and table 1.

    Returns:
        The trained layers, input layer first.

    >>> import bsfe_jax, jax, numpy as np
    >>> histograms = np.eye(60, dtype=np.float32)[:4]
    >>> stack = bsfe_jax.train_fe_sae(jax.random.key(0), histograms[:3])
    >>> int(bsfe_jax.reconstruction_residual(stack, histograms).argmax())
    3
    """
    stack = autoencoder.init(key, (seeds.shape[1], *config.fe_hidden), config.fe_units)
    options: dict[str, Any] = {
        "units": config.fe_units,
        "optimizer": config.fe_optimizer,
        "is_sample": is_sample,
    }
    stack = autoencoder.pretrain(
        stack, seeds, key, config.fe_pretrain_epochs, config.fe_pretrain_rate, **options
    )
    return autoencoder.fine_tune(
        stack, seeds, config.fe_fine_tune_epochs, config.fe_fine_tune_rate, **options
    )


def reconstruction_residual(
    stack: autoencoder.Stack,
    histograms: Float[Array, "superpixels bins"],
    config: ForegroundConfig = DEFAULT_FOREGROUND,
) -> Float[Array, " superpixels"]:
    """Computes the distance between each histogram and its reconstruction (equation 2).

    Args:
        stack: An FE-SAE, as from `train_fe_sae`.
        histograms: Floats [superpixels, bins] in [0, 1].
        config: The settings that `stack` was trained with.

    Returns:
        Euclidean distances, float32 [superpixels].
    """
    features = autoencoder.encode(stack, histograms, config.fe_units)
    reconstruction = autoencoder.decode(stack, features, config.fe_units)
    return jnp.linalg.norm(histograms - reconstruction, axis=-1)


def residual_saliency(
    residual: Float[Array, " superpixels"],
    is_seed: Bool[Array, " superpixels"],
    smoothness: float = DEFAULT_FOREGROUND.smoothness,
    min_spread: float = DEFAULT_FOREGROUND.min_spread,
) -> Float[Array, " superpixels"]:
    """Converts reconstruction residuals to saliency (equation 3).

    Args:
        residual: Non-negative floats [superpixels], as from `reconstruction_residual`.
        is_seed: bool [superpixels], True for background seeds.
        smoothness: ξ, the slope of the sigmoid.
        min_spread: The lower bound of u − v, the seeds' maximum residual minus their mean
            residual. It prevents a division by zero when the seeds are identical.

    Returns:
        Floats [superpixels] in (0, 1), where 1 is salient. The seed with the maximum residual
        has 0.5.

    >>> import bsfe_jax, numpy as np
    >>> saliency = bsfe_jax.residual_saliency(np.array([1.0, 3, 9]), np.array([True, True, False]))
    >>> [round(float(value), 2) for value in saliency]
    [0.0, 0.5, 1.0]
    """
    seed_max = jnp.max(residual, where=is_seed, initial=0.0)
    seed_count = jnp.sum(is_seed, dtype=jnp.float32)
    seed_mean = jnp.sum(residual, where=is_seed) / jnp.maximum(seed_count, 1)
    spread = jnp.maximum(seed_max - seed_mean, min_spread)
    return jax.nn.sigmoid(smoothness * (residual - seed_max) / spread)
