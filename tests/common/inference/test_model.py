import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

from saljax_common import imaging
from saljax_common.errors import PictureError, UsageError
from saljax_common.inference.devices import DeviceStage, quantize_maps
from saljax_common.inference.model import HostStage, Model
from tests.images import make_device_redness_model, save_image


def create_images(count):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (10 + i, 30 - i, 3), np.uint8) for i in range(count)]


def create_red_model(traced_shapes=None):
    """Returns a model that outputs the red channel, at a higher resolution for portrait images."""

    def predict_red(params, batch):
        if traced_shapes is not None:
            traced_shapes.append(batch["resized"].shape)
        return {"saliency": batch["resized"][..., 0].astype(jnp.float32) * params}

    def resize_input(state):
        size = 8 if state["rgb"].shape[0] > state["rgb"].shape[1] else 4
        return {"resized": imaging.resize_image(state["rgb"], (size, size))}

    stages = HostStage(resize_input), DeviceStage(predict_red, np.float32(1 / 255), ["resized"])
    return Model("red", stages)


@pytest.mark.parametrize("batch_size", [None, 1, 3, 32])
def test_map_preserves_order_for_any_batch_size(batch_size):
    model, sources = create_red_model(), create_images(17)
    for source, saliency in zip(sources, model.map(sources, batch_size), strict=True):
        assert (saliency.shape, saliency.dtype) == (source.shape[:2], np.float32)
        np.testing.assert_array_equal(saliency, model(source))


def test_each_shape_compiles_once():
    traced_shapes = []
    list(create_red_model(traced_shapes).map(create_images(19)))
    assert sorted(shape[1] for shape in traced_shapes) == [4, 8]


def test_map_bounds_prefetch_from_an_infinite_source():
    counter, thread_count = itertools.count(), threading.active_count()
    maps = create_red_model().map((create_images(1)[0] for _ in counter), workers=2)
    assert len(list(itertools.islice(maps, 50))) == 50
    assert next(counter) < 50 + 40
    del maps
    assert threading.active_count() <= thread_count


def test_unreadable_image_fails_at_its_index(tmp_path):
    sources = [*create_images(2), tmp_path / "absent.jpg", *create_images(3)]
    results = create_red_model().run_pipeline(sources, imaging.read_downscaled, lambda *_: "done")
    assert [result == "done" for _, result in results] == [True, True, False, True, True, True]
    maps = create_red_model().map(sources)
    assert len([next(maps), next(maps)]) == 2
    with pytest.raises(PictureError, match=r"absent\.jpg"):
        next(maps)


def test_map_switches_to_processes_after_many_paths(tmp_path, monkeypatch):
    model, images = make_device_redness_model(), create_images(11)
    paths = [save_image(tmp_path / f"{index}.png", image) for index, image in enumerate(images)]
    expected_maps, decoded_paths = list(model.map(images)), []
    read_downscaled = imaging.read_downscaled

    def record_decoding(path):
        decoded_paths.append(path)
        return read_downscaled(path)

    monkeypatch.setattr(imaging, "read_downscaled", record_decoding)
    monkeypatch.setattr(Model, "choose_process_count", lambda *_: 1)
    monkeypatch.setattr("saljax_common.inference.model.MIN_PROCESS_JOB_SIZE", 4)
    np.testing.assert_equal(list(model.map((path for path in paths), 4)), expected_maps)
    assert sorted(decoded_paths) == paths[:4]


@pytest.mark.parametrize(
    ("core_count", "backend", "image_count", "expected"),
    [(16, "gpu", 5000, 16), (16, "gpu", 300, 0), (16, "cpu", 5000, 0), (2, "gpu", 5000, 0)],
)
def test_processes_need_an_accelerator_many_cores_and_many_images(
    monkeypatch, core_count, backend, image_count, expected
):
    model = create_red_model()
    for module in ("inference.model", "runtime.workers"):
        monkeypatch.setattr(f"saljax_common.{module}.count_usable_cores", lambda: core_count)
    monkeypatch.setattr("saljax_common.runtime.workers.get_memory_limit", lambda: 2**40)
    monkeypatch.setattr("jax.default_backend", lambda: backend)
    assert model.choose_process_count(image_count) == expected


@pytest.mark.parametrize(
    ("input_size", "expected_shape"), [(1024, (768, 1024)), (1200, (1200, 1600))]
)
def test_network_larger_than_working_size_gets_more_pixels(input_size, expected_shape):
    shapes = []

    def record_shape(states, batch_size):
        shapes.extend(state["rgb"].shape[:2] for state in states)
        return [{"saliency": np.ones((2, 2), np.float32)} for _ in states]

    record_shape.input_size, record_shape.batch_size = input_size, 1
    model, image = Model("large", (record_shape,)), np.zeros((1500, 2000, 3), np.uint8)
    assert model(image).shape == next(model.map([image])).shape == (1500, 2000)
    assert shapes == [expected_shape] * 2


def test_model_is_thread_safe():
    model, sources = create_red_model(), create_images(9)
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(lambda _: list(model.map(sources)), range(6)))
    for maps in results:
        np.testing.assert_equal(maps, [model(source) for source in sources])


def test_blank_images_and_transparent_pixels_have_zero_saliency():
    assert not create_red_model()(np.full((9, 9, 3), 200, np.uint8)).any()
    rgba = np.dstack([create_images(1)[0], np.tile(np.repeat(np.uint8([0, 255]), 15), (10, 1))])
    saliency = create_red_model()(rgba)
    assert not saliency[:, :15].any()
    assert saliency[:, 15:].any()


@pytest.mark.parametrize("source", ["cat.jpg", create_images(1)[0]])
def test_map_rejects_a_single_image(source):
    with pytest.raises(UsageError, match="call the model"):
        create_red_model().map(source)


def test_prefetch_is_bounded_for_any_worker_count():
    counter, image = itertools.count(), create_images(1)[0]
    stage = HostStage(lambda state: {"saliency": np.float32(state["rgb"][..., 0] > 9)}, 64)
    next(Model("wide", (stage,)).map((image for _ in counter), workers=256))
    assert next(counter) <= 512


@pytest.mark.parametrize(("image_count", "expected"), [(2, 4), (9, 9), (100, 32)])
def test_batch_size_is_capped_by_image_count_and_device_limit(image_count, expected):
    traced_shapes = []
    maps = create_red_model(traced_shapes).map(create_images(1) * image_count, batch_size=1000)
    assert len(list(maps)) == image_count
    assert [shape[0] for shape in traced_shapes] == [expected]


def test_device_quantization_equals_host_quantization():
    midpoints = np.float32((np.arange(-1, 257) + 0.5) / 255)
    maps = (midpoints.view(np.int32)[:, None] + np.arange(-40, 41, dtype=np.int32)).view(np.float32)
    np.testing.assert_array_equal(quantize_maps(maps), imaging.quantize_map(maps, maps.shape))
