import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bsfe_jax

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).random((3, 8), np.float32)[np.arange(12) % 3]


def test_single_layer_matches_tied_weight_formula():
    (layer,) = stack = jax.tree.map(lambda x: x + 0.1, bsfe_jax.init(KEY, (8, 5)))
    weights, bias, visible_bias = (np.array(layer[k]) for k in ("weights", "bias", "visible_bias"))
    hidden = 1 / (1 + np.exp(-INPUTS @ weights - bias))
    decoded = 1 / (1 + np.exp(-hidden @ weights.T - visible_bias))
    expected_loss = -np.sum(INPUTS * np.log(decoded) + (1 - INPUTS) * np.log(1 - decoded), axis=1)
    np.testing.assert_allclose(bsfe_jax.encode(stack, INPUTS), hidden, rtol=1e-5)
    np.testing.assert_allclose(bsfe_jax.decode(stack, hidden), decoded, rtol=1e-5)
    np.testing.assert_allclose(
        bsfe_jax.reconstruction_loss(stack, INPUTS, INPUTS), expected_loss, 1e-4
    )


def test_corrupt_zeroes_requested_fraction_and_preserves_other_inputs():
    noisy = np.asarray(bsfe_jax.corrupt(KEY, jnp.full(20_000, 2.0), 0.3))
    assert set(noisy) == {0, 2}
    assert np.mean(noisy == 0) == pytest.approx(0.3, abs=0.01)


def test_layer_loss_has_gradients_only_for_last_layer():
    compute_grads = jax.grad(lambda stack: bsfe_jax.layer_loss(stack, INPUTS, KEY, 0.3).sum())
    first_grads, last_grads = jax.jit(compute_grads)(bsfe_jax.init(KEY, (8, 5, 4)))
    assert not any(np.any(grad) for grad in first_grads.values())
    assert all(np.any(grad) for grad in last_grads.values())


@pytest.mark.parametrize("units", ["sigmoid", "relu"])
def test_each_phase_reduces_reconstruction_error_under_jit_vmap_and_strict_promotion(units):
    def compute_errors(key):
        initial = bsfe_jax.init(key, (8, 12, 12) if units == "sigmoid" else (8, 12), units)
        pretrained = bsfe_jax.pretrain(initial, INPUTS, key, 40, corruption=0.1, units=units)
        fine_tuned = bsfe_jax.fine_tune(pretrained, INPUTS, 200, 1e-2, units=units)
        reconstructions = [
            bsfe_jax.decode(stack, bsfe_jax.encode(stack, INPUTS, units), units)
            for stack in (initial, pretrained, fine_tuned)
        ]
        return jnp.abs(jnp.stack(reconstructions) - INPUTS[None]).mean(axis=(1, 2))

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        errors = np.asarray(jax.jit(jax.vmap(compute_errors))(jax.random.split(KEY, 2)))
    assert (np.diff(errors) < 0).all()
    assert errors[:, -1].max() < 0.03
