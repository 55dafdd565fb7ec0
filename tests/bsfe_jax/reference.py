"""A slow float64 reference for section 2.2, table 1 and algorithm 1 of Yan et al.

Every constant is a literal here. Only the parts that the paper cites or randomizes come from
`bsfe_jax`: the Ncut graph, the cut, and the initial params. `is_compact` applies the deviations
that docs/bsfe.md lists for the preset `compact`.
"""

import zlib

import jax
import numpy as np

import bsfe_jax


def compute_sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def compute_activations(stack, inputs, is_compact):
    """Returns `inputs`, then the output of each encoder layer and of each tied decoder layer."""
    activate = np.tanh if is_compact else compute_sigmoid
    activations = [inputs]
    for layer in stack:
        activations.append(activate(activations[-1] @ layer["weights"] + layer["bias"]))
    for layer in stack[::-1]:
        preactivation = activations[-1] @ layer["weights"].T + layer["visible_bias"]
        is_linear = is_compact and layer is stack[0]
        activations.append(preactivation if is_linear else activate(preactivation))
    return activations


def train_stack(stack, inputs, epochs, learning_rate, is_compact):
    """Updates `stack` in place by backpropagation: cross-entropy and SGD, or MSE and Adam."""

    def compute_derivative(activation):
        return 1 - activation**2 if is_compact else activation * (1 - activation)

    moments = {}
    for step in range(1, epochs + 1):
        activations = compute_activations(stack, inputs, is_compact)
        error, grads = activations.pop() - inputs, [{} for _ in stack]
        for layer, grad in zip(stack, grads, strict=True):
            layer_input = activations.pop()
            grad.update(weights=error.T @ layer_input, visible_bias=error.sum(axis=0))
            error = error @ layer["weights"] * compute_derivative(layer_input)
        for layer, grad in zip(stack[::-1], grads[::-1], strict=True):
            layer_input = activations.pop()
            grad.update(weights=grad["weights"] + layer_input.T @ error, bias=error.sum(axis=0))
            error = error @ layer["weights"].T * compute_derivative(layer_input)
        for depth, grad in enumerate(grads):
            for name, update in grad.items():
                if is_compact:
                    m, v = moments.get((depth, name), (0, 0))  # Adam's first and second moments.
                    m, v = 0.9 * m + 0.1 * update, 0.99 * v + 0.01 * update**2
                    moments[depth, name] = m, v
                    update = m / (1 - 0.9**step) / np.sqrt(v / (1 - 0.99**step) + 1e-6)
                stack[depth][name] -= learning_rate * update


def train_fe_sae(initial_stack, inputs, pretraining, fine_tuning, is_compact=False):
    """Returns the trained stack. `pretraining` and `fine_tuning` are (epochs, learning rate)."""
    stack = jax.tree.map(lambda x: np.array(x, float), initial_stack)
    for depth, layer in enumerate(stack):
        features = compute_activations(stack, inputs, is_compact)[depth]
        train_stack([layer], features, *pretraining, is_compact)
    train_stack(stack, inputs, *fine_tuning, is_compact)
    return stack


def compute_histogram(pixels, is_compact):
    counts = np.array([np.histogram(channel, 20, (0, 256))[0] for channel in pixels.T])
    if is_compact:
        kernel = np.exp(-np.square(np.subtract.outer(range(20), range(20))) / (2 * 1.25**2))
        counts = counts @ (kernel / kernel.sum(axis=1, keepdims=True))
    return counts.ravel() / len(pixels)


def compute_equation_3(residual, is_seed):
    u, v = residual[is_seed].max(), residual[is_seed].mean()
    if u == v:  # The limit of the formula as u - v tends to 0.
        return (1 + np.sign(residual - u)) / 2
    return compute_sigmoid(-6 * (u - residual) / (u - v))


def run_algorithm_1(rgb, labels, mask, is_compact=False):
    """Returns each superpixel's saliency, and each region's (seed count, superpixel count)."""
    affinities = bsfe_jax.segment(rgb).affinities
    histograms = np.array(
        [compute_histogram(rgb[labels == label], is_compact) for label in range(len(mask))]
    )

    def split_region(path, region):
        partition = bsfe_jax.normalized_cut(affinities[np.ix_(region, region)])
        return [(path + "0", region[partition]), (path + "1", region[~partition])]

    saliency, region_sizes = 1 - mask, []  # Line 1.
    pending_regions = split_region("", np.arange(len(mask)))  # Lines 2 and 3.
    while pending_regions:
        path, region = pending_regions.pop()  # Lines 5 and 12.
        is_seed = mask[region] > 0.7  # Line 6.
        region_sizes.append((is_seed.sum(), len(region)))
        should_train = 24 <= is_seed.sum() < len(region) if is_compact else is_seed.any()
        if should_train:
            key = jax.random.key(zlib.crc32(path.encode()))
            stack = bsfe_jax.init(key, (60, 60, 60), "tanh" if is_compact else "sigmoid")
            seeds = histograms[region[is_seed]]
            stack = train_fe_sae(stack, seeds, (15, 1e-2), (100, 1e-3), is_compact)  # Line 7.
            # Lines 8 to 11.
            reconstruction = compute_activations(stack, histograms[region], is_compact)[-1]
            residual = np.linalg.norm(histograms[region] - reconstruction, axis=1)
            saliency[region] = (saliency[region] + compute_equation_3(residual, is_seed)) / 2
        if 3 * len(region) <= 10 * is_seed.sum() <= 7 * len(region):  # Line 13.
            pending_regions += split_region(path, region)
    return saliency, region_sizes
