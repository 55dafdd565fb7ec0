import functools
import multiprocessing
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from saljax_common import imaging
from saljax_common.errors import UsageError
from saljax_common.inference.model import HostStage, Model
from saljax_common.inference.network_stage import NetworkStage

RGB = imaging.resize_image(np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8), (30, 44))
IMAGES = np.stack([RGB, RGB[::-1], np.full_like(RGB, 200)]) / np.float32(255)


def resize_input(state):
    return {"image": imaging.resize_image(state["rgb"], (16, 16))}


def predict_linear(params, batch):
    image = batch["image"] / (255 if batch["image"].dtype == np.uint8 else 1)
    return {"saliency": jax.nn.sigmoid(image @ params["color"]) * batch.get("prior", 1)}


def create_linear_model(*inputs):
    stage = NetworkStage(predict_linear, {"color": np.float32([2, -1, -1])}, ["image", *inputs], 16)
    return Model("linear", (HostStage(resize_input), stage), "linear")


def test_apply_equals_the_model_under_every_transformation():
    model = create_linear_model()
    expected, apply = np.stack([model(image) for image in IMAGES]), model.apply
    assert not expected[2].any()
    for maps in (
        jax.jit(lambda images: apply(model.params, images))(IMAGES),
        apply(model.params, (IMAGES * 255).round().astype(np.uint8)),
        jax.vmap(apply, (None, 0))(model.params, IMAGES),
        jax.pmap(apply, in_axes=(None, 0))(model.params, IMAGES[None])[0],
    ):
        np.testing.assert_allclose(maps, expected, atol=1 / 255)
    grads = jax.grad(lambda *inputs: apply(*inputs).mean(), (0, 1))(model.params, IMAGES)
    assert all(np.isfinite(grad).all() and grad.any() for grad in jax.tree.leaves(grads))


@pytest.mark.parametrize(
    "images", [IMAGES * 255, IMAGES[..., 0], IMAGES.astype(int), IMAGES[:0], "cat.jpg"]
)
def test_apply_rejects_invalid_images(images):
    with pytest.raises(UsageError, match=r"\[B, H, W, 3\]"):
        create_linear_model().apply(create_linear_model().params, images)


def test_apply_requires_prior_and_warns_about_skipped_host_stages():
    model, params = create_linear_model("prior"), create_linear_model().params
    halved = model.apply(params, IMAGES, jnp.full((3, 5, 7), 0.5))
    np.testing.assert_allclose(2 * halved, create_linear_model().apply(params, IMAGES), atol=1e-6)
    invalid_cases = (
        (model, None),
        (model, IMAGES[0, ..., 0]),
        (create_linear_model(), IMAGES[..., 0]),
    )
    for case_model, prior in invalid_cases:
        with pytest.raises(UsageError, match="prior"):
            case_model.apply(params, IMAGES, prior)
    with pytest.warns(UserWarning, match="stops after its network"):
        Model("refined", (*create_linear_model().stages, HostStage(dict))).apply(params, IMAGES)
    with pytest.raises(UsageError, match="only on the host"):
        Model.from_function(np.min).apply({}, IMAGES)


def test_model_stays_in_float32_in_64_bit_mode():
    model = create_linear_model()
    with jax.enable_x64(True):
        assert "f64" not in jax.jit(model.apply).lower(model.params, IMAGES).as_text()
        assert model(RGB).dtype == np.float32


MESH_SCRIPT = """
import jax, numpy as np
from saljax_common.inference.network_stage import NetworkStage

def predict_patch_means(params, batch):
    patches = batch["image"].reshape(-1, 2, 2, 2, 2 * 3).swapaxes(2, 3).reshape(-1, 12)
    return {"saliency": (patches @ params["weights"]).reshape(-1, 2, 2)}

jax.config.update("jax_num_cpu_devices", 2)
images = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
with jax.set_mesh(jax.make_mesh((2,), ("data",))):
    weights = np.full(12, 1 / 12, np.float32)
    stage = NetworkStage(predict_patch_means, {"weights": weights}, ["image"], 4)
    maps = stage.apply(stage.get_params(), jax.device_put(images, jax.P("data")))
    (state,) = stage([{"image": images[0]}], 1)
assert maps.sharding.spec[0] == "data"
np.testing.assert_allclose(maps, stage.apply(stage.get_params(), images), atol=1e-6)
np.testing.assert_allclose(state["saliency"][0, 0], images[0, :2, :2].mean(), atol=1e-6)
"""


def test_stage_runs_under_a_mesh_with_explicit_axes():
    subprocess.run([sys.executable, "-c", MESH_SCRIPT], check=True)


def test_tracing_model_call_raises_error_that_suggests_apply():
    with pytest.raises(UsageError, match=r"model\.apply"):
        jax.jit(create_linear_model())(RGB)


def test_with_params_returns_an_independent_model():
    model = create_linear_model()
    original_map, negated = model(RGB), model.with_params(jax.tree.map(jnp.negative, model.params))
    np.testing.assert_allclose(negated(RGB), 1 - original_map, atol=1e-6)
    np.testing.assert_array_equal(negated.params["color"], -model.params["color"])
    np.testing.assert_array_equal(model(RGB), original_map)
    assert negated.fingerprint != model.fingerprint
    with pytest.raises(UsageError, match="same keys"):
        model.apply({"params": model.params}, IMAGES)
    with pytest.raises(UsageError, match="color"):
        model.with_params({"color": np.zeros(4)})


def test_derived_stages_are_built_once_for_each_set_of_params():
    def build_stages(params):
        return (NetworkStage(predict_linear, params, ["image"], 32),)

    model = create_linear_model()
    (stage,) = model.network.derive_stages(build_stages)
    assert model.network.derive_stages(build_stages)[0] is stage
    negated = model.with_params(jax.tree.map(jnp.negative, model.params))
    (negated_stage,) = negated.network.derive_stages(build_stages)
    assert negated_stage.hash_params() == negated.network.hash_params()
    assert negated.network.hash_params() != stage.hash_params()


def test_from_function_is_picklable_and_validates_maps():
    model = pickle.loads(pickle.dumps(Model.from_function(functools.partial(np.max, axis=2))))
    np.testing.assert_allclose(list(model.map([RGB, RGB])), [RGB.max(axis=2) / 255] * 2)
    with pytest.raises(UsageError, match="sigmoid"):
        Model.from_function(lambda rgb: rgb[..., 0] - 128.0)(RGB)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_model_predicts_in_spawned_worker_and_raises_in_forked_worker():
    model = create_linear_model()
    model.apply(model.params, IMAGES)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(model, [RGB]).get(120), model(RGB))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for result in (pool.apply_async(model, [RGB]), pool.apply_async(create_linear_model)):
            with pytest.raises(UsageError, match="spawn"):
                result.get(120)
