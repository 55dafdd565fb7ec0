import csv
import math

import flax.linen as nn
import jax
import numpy as np
import pytest

import saljax
from launch.dispatch import dispatch_command
from saljax.profiling.flops import count_flops
from saljax_common.nn import winograd

IMAGES, KERNEL = np.zeros((2, 6, 8, 4), np.float32), np.zeros((3, 3, 4, 4), np.float32)
DENSE_FLOPS = 2 * (2 * 6 * 8) * 4 * 4


def convolve(images, kernel, **options):
    options["dimension_numbers"] = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", **options)


@pytest.mark.parametrize(
    ("function", "dense_layer_count"),
    [
        (lambda x, kernel: jax.nn.relu(x @ kernel[0, 0]), 1),
        (convolve, 9),
        (lambda x, kernel: winograd.convolve_3x3(x, kernel, 2), 9),
        (lambda x, kernel: convolve(x, kernel[:, :, :1], feature_group_count=4), 9 / 4),
        (lambda x, kernel: jax.lax.conv_transpose(x, kernel, (2, 2), "SAME"), 9),
        (lambda x, kernel: jax.lax.scan(lambda x, dense: (x @ dense, None), x, kernel[0]), 3),
        (
            lambda x, kernel: jax.lax.while_loop(jax.numpy.any, lambda x: x @ kernel[0, 0], x),
            math.nan,
        ),
    ],
)
def test_flops_equal_those_of_the_direct_algorithm(function, dense_layer_count):
    expected = pytest.approx(dense_layer_count * DENSE_FLOPS, nan_ok=True)
    assert count_flops(function, IMAGES, KERNEL) == expected


def test_profile_measures_a_network_and_escapes_its_name(tmp_path):
    variables = {"params": {"kernel": np.zeros((3, 3, 3, 1), np.float32), "bias": np.float32([0])}}
    model = saljax.from_network(nn.Conv(1, (3, 3)), variables, size=32)
    (profile,) = saljax.profile({"=a|b_": model}, output_dir=tmp_path, batch_size=1, seconds=0)
    assert (profile.size, profile.params, profile.flops) == (32, 28, 2 * 27 * 32 * 32)
    assert profile.peak_memory_mb * 1e6 >= 32 * 32 * (3 + 4) + 28 * 4
    assert profile.latency_ms > 0 and profile.images_per_second > 0
    assert r"| =a\|b\_ | 32 | 0.00 |" in (tmp_path / "profile.md").read_text("utf-8")
    assert r"=a\textbar{}b\_ & 32 & 0.00 &" in (tmp_path / "profile.tex").read_text()
    (row,) = csv.DictReader((tmp_path / "profile.csv").read_text("utf-8").splitlines())
    assert (row["model"], row["params"], row["flops"]) == ("'=a|b_", "28", "55296")


def test_command_prints_dashes_for_a_host_model_and_preserves_edits(tmp_path, capsys):
    command = ["profile", "Prior=rbd", "--seconds=0", f"--output_dir={tmp_path}"]
    assert dispatch_command([*command, "--format=latex"]) == 0
    assert "Prior & -- & -- & -- & " in capsys.readouterr().out
    (tmp_path / "profile.tex").write_text("edited")
    assert dispatch_command(command) == 2
    assert "profile.tex" in capsys.readouterr().err
