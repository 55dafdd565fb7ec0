import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

import saljax
from launch.dispatch import dispatch_command
from saljax.matting.crop_refinement import merge_maps
from saljax_common.inference.network_stage import NetworkStage
from tests.images import composite_colors, make_disc_alpha

FULL_BOX, INNER_BOX = np.array([0, 0, 1, 1.0]), np.array([0.1, 0.1, 0.9, 0.9])


def make_disc(center_x, radius):
    return np.uint8(255 * make_disc_alpha(200, 300, radius, (0.5, center_x)))


@pytest.mark.parametrize(
    ("initial_map", "refined_map", "expected_map"),
    [
        (make_disc(0.3, 0.2), make_disc(0.31, 0.18), make_disc(0.31, 0.18)),
        (
            make_disc(0.3, 0.2),
            make_disc(0.3, 0.2) - make_disc(0.3, 0.03),
            make_disc(0.3, 0.2) - make_disc(0.3, 0.03),
        ),
        (make_disc(0.3, 0.2), 0 * make_disc(0.3, 0.2), make_disc(0.3, 0.2)),
        (
            make_disc(0.2, 0.2) | make_disc(0.8, 0.03),
            make_disc(0.2, 0.19),
            make_disc(0.2, 0.19) | make_disc(0.8, 0.03),
        ),
        (make_disc(0.3, 0.2), make_disc(0.3, 0.2) | make_disc(0.8, 0.1), make_disc(0.3, 0.2)),
        (
            make_disc(0.3, 0.2),
            make_disc(0.3, 0.2) | make_disc(0.5, 0.15),
            make_disc(0.3, 0.2) | make_disc(0.5, 0.15),
        ),
    ],
    ids=[
        "shifted",
        "hole added",
        "all dropped",
        "one dropped",
        "separate object",
        "connected part",
    ],
)
def test_merge_refines_outlines_but_preserves_object_set(initial_map, refined_map, expected_map):
    assert (
        np.mean((merge_maps(initial_map, refined_map, FULL_BOX) > 127) != (expected_map > 127))
        < 1e-4
    )


def test_merge_rejects_region_truncated_by_crop():
    initial_map = make_disc(0.3, 0.2)
    refined_map = initial_map.copy()
    refined_map[90:110, 100:] = 255
    assert not merge_maps(initial_map, refined_map, INNER_BOX)[:, 160:].any()
    assert merge_maps(initial_map, refined_map, FULL_BOX)[100, 160:].all()


def test_refinement_does_not_restore_neighbor_of_selected_object():
    large_disc, small_disc = (
        make_disc_alpha(400, 400, 0.3, (0.5, 0.5)),
        make_disc_alpha(400, 400, 0.015, (0.26, 0.26)),
    )
    red_stages = saljax.Model.from_function(lambda rgb: rgb[..., 0] > 125).stages
    no_op_stage = NetworkStage(lambda *_: {}, {}, ["rgb"], 1)
    model = saljax.Model(
        "red", (no_op_stage, *red_stages), make_refinement_stages=lambda params: red_stages
    )
    for keep, expected_alpha in ((None, 255), ("largest", 0)):
        rgba = saljax.cutout(composite_colors(large_disc + small_disc), model, keep=keep)
        assert rgba[104, 104, 3] == expected_alpha


def test_only_vit_with_default_options_has_refinement_stages():
    assert pickle.loads(pickle.dumps(saljax.load().make_refinement_stages))
    for options in ({"size": 182}, {"mssf": True}, {"model": "rbd"}):
        assert saljax.load(**options).make_refinement_stages is None


def test_thin_spokes_are_extracted_identically_by_command_and_python(tmp_path):
    layer = Image.new("L", (2000, 1400))
    draw = ImageDraw.Draw(layer)
    draw.circle((1300, 700), 420, None, 255, 24)
    for spoke in np.exp(1j * np.linspace(0, np.pi, 9)[1:]) * 410:
        draw.line(
            (1300 - spoke.real, 700 - spoke.imag, 1300 + spoke.real, 700 + spoke.imag), 255, 7
        )
    ground_truth = np.asarray(layer.reduce(2))
    Image.fromarray(250 - ground_truth // 5 * 4).save(image_path := tmp_path / "wheel.png")
    rgba = saljax.cutout(image_path)
    actual_mask, expected_mask = rgba[..., 3] > 127, ground_truth > 127
    assert (actual_mask & expected_mask).sum() / (actual_mask | expected_mask).sum() > 0.9
    output = tmp_path / "out.png"
    flags = [f"--output_file={output}", "--output=cutout"]
    assert dispatch_command(["predict", str(image_path), *flags]) == 0
    np.testing.assert_array_equal(Image.open(output), rgba)


def test_cutout_covers_the_object_of_the_initial_map():
    cutout_mask = saljax.refine(data.astronaut()) > 0.5
    initial_mask = saljax.load()(data.astronaut()) > 0.5
    assert (cutout_mask & initial_mask).sum() / initial_mask.sum() > 0.95
