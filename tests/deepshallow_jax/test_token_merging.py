import jax
import jax.numpy as jnp
import numpy as np
import pytest

from deepshallow_jax import Dinov2
from deepshallow_jax.token_merging import merge_tokens, unmerge_tokens

merge = jax.jit(merge_tokens, static_argnums=(2, 3))


@pytest.mark.parametrize("token_count", [10, 17])
def test_closest_sources_are_merged_into_their_nearest_targets(token_count):
    tokens = np.random.default_rng(0).normal(size=(2, token_count, 4)).astype(np.float32)
    merged = jax.device_get(merge(tokens, tokens, 3, jnp.float32))
    for image_tokens, assignment, means in zip(tokens, merged[1], merged.tokens, strict=True):
        distances = np.linalg.norm(image_tokens[1::2, None] - image_tokens[2::2], axis=-1)
        labels = np.arange(token_count)
        sources = distances.min(axis=1).argsort()[:3]
        labels[2 * sources + 1] = 2 * distances.argmin(axis=1)[sources] + 2
        np.testing.assert_array_equal(assignment @ assignment.T, labels[:, None] == labels)
        expected = [image_tokens[labels == label].mean(axis=0) for label in labels]
        np.testing.assert_allclose(assignment @ means, expected, atol=1e-6)
    restored = unmerge_tokens(merged, merged.tokens + 1, jnp.float32)
    np.testing.assert_allclose(restored, tokens + 1, atol=1e-6)


def test_tied_distances_leave_no_merged_token_empty():
    tokens = np.ones((2, 10, 4), np.float32)
    counts = merge(tokens, tokens, 3, jnp.float32).counts
    np.testing.assert_array_equal(counts, [[1, 4, 1, 1, 1, 1, 1]] * 2)


def test_merging_identical_tokens_preserves_features_and_input_gradients_are_finite():
    image, options = np.ones((1, 56, 56, 3), np.float32), {"width": 8, "depth": 4, "heads": 2}
    variables = jax.jit(Dinov2(**options).init)(jax.random.key(0), image)
    variables["params"]["positions"] *= 0
    apply_merged = Dinov2(**options, merged_fraction=0.5).apply

    def compute_loss(image):
        features = apply_merged(variables, image)
        return features[..., 0].sum(), features

    gradient, features = jax.jit(jax.grad(compute_loss, has_aux=True))(image)
    expected = jax.jit(Dinov2(**options).apply)(variables, image)
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert np.isfinite(gradient).all() and gradient.any()
