"""The stacked denoising autoencoder of both BS-SAE and FE-SAE (Yan et al., figure 2).

A stack is a list of layers. A layer is a dict with "weights" [visible, hidden], "bias" [hidden] and
"visible_bias" [visible]; its decoder uses the transposed weights. Sigmoid units model inputs in
[0, 1], with a cross-entropy loss. ReLU and tanh units model unbounded inputs, with a linear output
and a squared-error loss. Every function is pure.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

Layer = dict[str, Array]
Stack = Sequence[Layer]
AffineFunction = Callable[[Array, Array, Array], Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}
OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "adam": functools.partial(optax.adam, b1=0.9, b2=0.99, eps=0.0, eps_root=1e-6),
    "sgd": optax.sgd,
}


def init(key: PRNGKeyArray, sizes: Sequence[int], units: str = "sigmoid") -> list[Layer]:
    """Initializes a stack with Glorot-uniform weights and zero biases.

    Args:
        key: The random key of the weights.
        sizes: The input width, followed by the width of each hidden layer.
        units: "sigmoid", "relu" or "tanh". Sigmoid units get a gain of 4.

    Returns:
        `len(sizes) - 1` float32 layers, input layer first.
    """
    gain = 4.0 if units == "sigmoid" else 1.0
    initialize = jax.nn.initializers.glorot_uniform()
    return [
        {
            "weights": gain * initialize(jax.random.fold_in(key, depth), shape, jnp.float32),
            "bias": jnp.zeros(shape[1], jnp.float32),
            "visible_bias": jnp.zeros(shape[0], jnp.float32),
        }
        for depth, shape in enumerate(itertools.pairwise(sizes))
    ]


def corrupt(
    key: PRNGKeyArray, inputs: Float[Array, "*shape"], share: float
) -> Float[Array, "*shape"]:
    """Applies masking noise.

    Args:
        key: The random key of the noise.
        inputs: A float array of any shape.
        share: The probability, in [0, 1], that an element is set to zero.

    Returns:
        `inputs` with the sampled elements set to zero and the others unchanged.
    """
    return jnp.where(jax.random.bernoulli(key, share, inputs.shape), 0, inputs)


def apply_affine(
    inputs: Float[Array, "*batch n"], weights: Float[Array, "n m"], bias: Float[Array, " m"]
) -> Float[Array, "*batch m"]:
    """Computes `inputs @ weights + bias` with float32 accumulation.

    Args:
        inputs: Floats [..., n], which are cast to the dtype of `weights`.
        weights: Floats [n, m].
        bias: Floats [m].

    Returns:
        float32 [..., m].
    """
    outputs = jnp.matmul(inputs.astype(weights.dtype), weights, preferred_element_type=jnp.float32)
    return outputs + jnp.broadcast_to(bias.astype(jnp.float32), outputs.shape)


def encode(
    stack: Stack, inputs: Float[Array, "*batch visible"], units: str = "sigmoid"
) -> Float[Array, "*batch hidden"]:
    """Applies the encoder of every layer.

    Args:
        stack: The layers, input layer first.
        inputs: Floats [..., visible]; in [0, 1] for sigmoid units.
        units: "sigmoid", "relu" or "tanh".

    Returns:
        The activations of the last layer, float32 [..., hidden].
    """
    return _apply_encoder(apply_affine, stack, inputs, units)


def decode(
    stack: Stack, features: Float[Array, "*batch hidden"], units: str = "sigmoid"
) -> Float[Array, "*batch visible"]:
    """Reconstructs inputs from the activations of the last layer.

    Args:
        stack: The layers, input layer first.
        features: Floats [..., hidden], as from `encode`.
        units: "sigmoid", "relu" or "tanh".

    Returns:
        float32 [..., visible]: in [0, 1] for sigmoid units, and unbounded otherwise.
    """
    preactivations = _apply_decoder(apply_affine, stack, features, units)
    return jax.nn.sigmoid(preactivations) if units == "sigmoid" else preactivations


def reconstruction_loss(
    stack: Stack,
    inputs: Float[Array, "*batch visible"],
    targets: Float[Array, "*batch visible"],
    units: str = "sigmoid",
) -> Float[Array, "*batch"]:
    """Computes the loss of reconstructing `targets` from `inputs`.

    Args:
        stack: The layers, input layer first.
        inputs: Floats [..., visible], possibly corrupted.
        targets: Floats [..., visible]; in [0, 1] for sigmoid units.
        units: "sigmoid" for cross-entropy; "relu" or "tanh" for half the squared error.

    Returns:
        The loss of each sample, summed over the visible units, float32 [...].
    """
    return jnp.sum(_compute_unit_losses(apply_affine, stack, inputs, targets, units), axis=-1)


def layer_loss(
    stack: Stack,
    inputs: Float[Array, "*batch visible"],
    key: PRNGKeyArray,
    corruption: float = 0.0,
    units: str = "sigmoid",
) -> Float[Array, "*batch"]:
    """Computes the greedy pretraining loss of the last layer.

    The last layer denoises the features of the earlier layers, which receive no gradient.

    Args:
        stack: The layers up to and including the one in training.
        inputs: The inputs of the first layer, floats [..., visible].
        key: The random key of the masking noise.
        corruption: The probability that an input of the last layer is set to zero.
        units: "sigmoid", "relu" or "tanh".

    Returns:
        The `reconstruction_loss` of each sample, float32 [...].
    """
    features = jax.lax.stop_gradient(encode(stack[:-1], inputs, units))
    noisy_features = corrupt(key, features, corruption) if corruption else features
    return reconstruction_loss(stack[-1:], noisy_features, features, units)


def pretrain(
    stack: Stack,
    inputs: Float[Array, "samples visible"],
    key: PRNGKeyArray,
    epochs: int = 15,
    rate: float = 1e-2,
    *,
    corruption: float = 0.0,
    units: str = "sigmoid",
    optimizer: str = "adam",
    is_sample: Bool[Array, " samples"] | None = None,
) -> list[Layer]:
    """Trains one layer at a time as a denoising autoencoder, input layer first.

    Args:
        stack: The initial layers.
        inputs: The training samples, floats [samples, visible]. Their losses are summed.
        key: The random key of the masking noise.
        epochs: The number of full-batch steps per layer.
        rate: The learning rate.
        corruption: The probability that an input of the layer in training is set to zero.
        units: "sigmoid", "relu" or "tanh".
        optimizer: "adam" or "sgd".
        is_sample: bool [samples], False for padding rows. None means no padding.

    Returns:
        The trained layers.
    """

    def add_noise(depth: int, features: Array, epoch: Array) -> Array:
        if not corruption:
            return features
        return corrupt(jax.random.fold_in(key, depth * epochs + epoch), features, corruption)

    transformation = OPTIMIZERS[optimizer](rate)
    trained_layers: list[Layer] = []
    for depth, layer in enumerate(stack):
        features = encode(trained_layers, inputs, units)
        add_layer_noise = functools.partial(add_noise, depth)
        trained_layers += _train_full_batch(
            [layer], features, epochs, transformation, units, is_sample, add_layer_noise
        )
    return trained_layers


def fine_tune(
    stack: Stack,
    inputs: Float[Array, "samples visible"],
    epochs: int = 100,
    rate: float = 1e-3,
    *,
    units: str = "sigmoid",
    optimizer: str = "adam",
    is_sample: Bool[Array, " samples"] | None = None,
) -> list[Layer]:
    """Trains all layers jointly to reconstruct `inputs`.

    Args:
        stack: The initial layers.
        inputs: The training samples, floats [samples, visible]. Their losses are summed.
        epochs: The number of full-batch steps.
        rate: The learning rate.
        units: "sigmoid", "relu" or "tanh".
        optimizer: "adam" or "sgd".
        is_sample: bool [samples], False for padding rows. None means no padding.

    Returns:
        The trained layers.
    """
    transformation = OPTIMIZERS[optimizer](rate)
    return _train_full_batch(list(stack), inputs, epochs, transformation, units, is_sample)


def _train_full_batch(
    stack: list[Layer],
    samples: Array,
    epoch_count: int,
    optimizer: optax.GradientTransformation,
    units: str,
    is_sample: Array | None,
    add_noise: Callable[[Array, Array], Array] = lambda features, epoch: features,
) -> list[Layer]:
    columns = samples.T

    def compute_loss(stack: Stack, epoch: Array) -> Array:
        inputs = add_noise(columns, epoch)
        losses = _compute_unit_losses(_apply_affine_to_columns, stack, inputs, columns, units)
        return jnp.sum(losses.sum(axis=0), where=is_sample)

    def train_step(carry: tuple, epoch: Array) -> tuple[tuple, None]:
        stack, optimizer_state = carry
        grads = jax.grad(compute_loss)(stack, epoch)
        with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power.
            updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return (optax.apply_updates(stack, updates), optimizer_state), None

    carry, _ = jax.lax.scan(train_step, (stack, optimizer.init(stack)), jnp.arange(epoch_count))
    return carry[0]


def _apply_affine_to_columns(inputs: Array, weights: Array, bias: Array) -> Array:
    """Computes `apply_affine` for `inputs` [n, samples].

    On a CPU, narrow layers train a sixth faster in this layout.
    """
    return weights.T @ inputs + bias[:, None]


def _apply_encoder(affine: AffineFunction, stack: Stack, inputs: Array, units: str) -> Array:
    for layer in stack:
        inputs = ACTIVATIONS[units](affine(inputs, layer["weights"], layer["bias"]))
    return inputs


def _apply_decoder(affine: AffineFunction, stack: Stack, features: Array, units: str) -> Array:
    """Returns the pre-activations of the visible units."""
    for layer in reversed(stack[1:]):
        features = ACTIVATIONS[units](affine(features, layer["weights"].T, layer["visible_bias"]))
    return affine(features, stack[0]["weights"].T, stack[0]["visible_bias"])


def _compute_unit_losses(
    affine: AffineFunction, stack: Stack, inputs: Array, targets: Array, units: str
) -> Array:
    features = _apply_encoder(affine, stack, inputs, units)
    preactivations = _apply_decoder(affine, stack, features, units)
    if units == "sigmoid":
        return jax.nn.softplus(preactivations) - targets * preactivations
    return (preactivations - targets) ** 2 / 2
