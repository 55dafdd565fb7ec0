import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import bsfe_jax


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_sgd_accumulates_gradients_with_configured_momentum(momentum):
    config = dataclasses.replace(bsfe_jax.PRESETS["paper"], momentum=momentum)
    optimizer = bsfe_jax.training.make_task(config).phases[-1].optimizer
    gradient = jnp.ones(2)
    first_update, state = optimizer.update(gradient, optimizer.init(gradient))
    second_update, _ = optimizer.update(gradient, state)
    learning_rate = config.fine_tune_rates[0] * config.batch_size * config.patches
    np.testing.assert_allclose(first_update, -learning_rate, rtol=1e-5)
    np.testing.assert_allclose(second_update, -learning_rate * (1 + momentum), rtol=1e-5)
