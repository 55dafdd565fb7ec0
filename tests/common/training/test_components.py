import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bsfe_jax
from saljax_common.errors import UsageError
from saljax_common.training import components
from saljax_common.training.components import TaskOptions
from saljax_common.training.examples import stack_channels


def compute_numpy_loss(logits, mask, weight):
    return weight * np.abs(np.asarray(logits) - mask)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logits, mask: None, "<lambda> .* returned None"),
        (lambda logits, mask: (logits, mask), r"returned \(float32 \[8, 8\], float32"),
        (lambda logits, mask: jnp.sum(logits > mask), r"returned int32 \[\]"),
        (lambda logits: logits, "raised TypeError"),
        (
            functools.partial(compute_numpy_loss, weight=2),
            r"compute_numpy_loss .* TracerArrayConversionError at .*test_components.py:\d+",
        ),
    ],
)
def test_invalid_loss_error_names_it_and_the_expected_shape(loss, message):
    with pytest.raises(UsageError, match=message) as error_info:
        components.hash_components(TaskOptions(loss=loss), 16, 8)
    assert "both [8, 8]" in str(error_info.value)


@pytest.mark.parametrize(
    "augment",
    [
        lambda key, image, mask: image,
        lambda key, image, mask: (image[1:], mask[1:]),
        lambda key, image, mask: (mask, image),
        lambda image, mask: (image, mask),
    ],
)
def test_invalid_augmentation_error_names_it_and_the_expected_shape(augment):
    with pytest.raises(UsageError, match=r"<lambda> .* \[16, 16, 3\] and a mask \[16, 16\]"):
        components.hash_components(TaskOptions(augment=augment), 16, 8)


def test_invalid_prior_error_names_it_and_the_expected_shape():
    rgb = np.zeros((4, 6, 3), np.uint8)
    with pytest.raises(UsageError, match=r"prior negative .* \[H, W\].* uint8 \[4, 6, 3\]"):
        stack_channels(2, np.negative, rgb, rgb[..., 0])


def test_custom_augmentation_keeps_the_prior_aligned():
    def flip_and_invert(key, image, mask):
        return 1 - image[::-1], mask[::-1]

    example = np.random.default_rng(0).random((4, 4, 5), np.float32)
    apply = jax.jit(functools.partial(components.apply_augmentation, flip_and_invert))
    expected = np.dstack([1 - example[..., :3], example[..., 3:]])[::-1]
    np.testing.assert_allclose(apply(jax.random.key(0), example), expected)


def test_bsfe_passes_the_grid_of_soft_augmented_labels_to_a_custom_loss():
    def compute_corner_label(logits, mask):
        return mask[0, -1] + 0 * logits.sum()

    options = TaskOptions(compute_corner_label, lambda key, image, mask: (image, mask.T), True)
    fields = {"side": 6, "patch": 3, "stride": 1, "hidden": (4,)}
    task = bsfe_jax.training.make_task(
        dataclasses.replace(bsfe_jax.PRESETS["compact"], **fields), options
    )
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    examples = np.zeros((1, 6, 6, 4), np.uint8)
    examples[0, -1, 0, 3] = 51
    metrics = jax.jit(task.phases[-1].loss)(params, examples, jax.random.key(0)[None])
    np.testing.assert_allclose(metrics["loss"], [0.2], rtol=1e-6)
