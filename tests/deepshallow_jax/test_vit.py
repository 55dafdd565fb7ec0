import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from deepshallow_jax import vit


@pytest.mark.parametrize("token_count", [5, 6])
def test_cudnn_attention_padding_does_not_change_values_or_gradients(monkeypatch, token_count):
    qkv = np.random.default_rng(0).normal(size=(2, token_count, 3, 2, 8)).astype(np.float32)
    attention, calls = jax.nn.dot_product_attention, []

    def run_attention_on_cpu(query, *arguments, implementation, **options):
        calls.append((implementation, query.shape[1]))
        return attention(query, *arguments, **options)

    def compute_output_and_gradient(dtype):
        def compute_loss(qkv):
            output = vit._apply_attention(qkv, dtype).astype(jnp.float32)
            return jnp.sum(output**2), output

        return jax.jit(jax.grad(compute_loss, has_aux=True))(qkv)

    monkeypatch.setattr(vit, "is_ampere_or_later", lambda device: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", run_attention_on_cpu)
    expected, actual = map(compute_output_and_gradient, (jnp.float32, jnp.bfloat16))
    assert calls == [("cudnn", 6)]
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert np.linalg.norm(actual_array - expected_array) < 0.02 * np.linalg.norm(expected_array)


@pytest.mark.parametrize(
    ("capability", "expected"), [("9.0", True), ("10.0", True), ("7.5", False), ("gfx942", False)]
)
def test_cudnn_attention_requires_ampere_or_later(capability, expected):
    device = types.SimpleNamespace(compute_capability=capability)
    assert vit.is_ampere_or_later(device) is expected


def test_attention_on_chunks_of_queries_equals_attention_on_all(monkeypatch):
    qkv = np.random.default_rng(0).normal(size=(2, 7, 3, 2, 8)).astype(np.float32)
    expected = jax.jit(lambda: vit._apply_attention(qkv, jnp.float32))()
    monkeypatch.setattr(vit, "_MAX_UNCHUNKED_TOKEN_COUNT", 4)
    monkeypatch.setattr(vit, "_QUERY_CHUNK_SIZE", 3)
    actual = jax.jit(lambda: vit._apply_attention(qkv, jnp.float32))()
    np.testing.assert_allclose(actual, expected, atol=1e-6)
