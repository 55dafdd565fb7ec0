"""The commands store exported functions, and reuse one only for the same computation."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from skimage import data

from saljax_common.inference import executables

STAGE_SCRIPT = """
import ast, functools, sys
import numpy as np
from saljax_common.inference.devices import DeviceStage

def scale_input(gain, weight, batch):
    print("traced", end=" ")
    return {"y": gain * weight * batch["x"]}

for gain, weight, element_count in ast.literal_eval(sys.argv[1]):
    stage = DeviceStage(functools.partial(scale_input, gain), np.float32(weight), ["x"])
    (result,) = stage([{"x": np.ones(element_count, np.float32)}], 1)
    print(int(result["y"].sum()), end=" ")
"""

COMMAND_SCRIPT = """
import atexit, sys
from launch.dispatch import main

atexit.register(lambda: print("flax" in sys.modules))
main()
"""


def run_script(script, *arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, check=True)


def run_stages(directory, jobs=((2, 3, 1),), prefix="", **variables):
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(directory),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "SALJAX_CODE_DIGEST": "original",
    }
    process = run_script(prefix + STAGE_SCRIPT, jobs, **defaults | variables)
    return process.stdout.strip(), process.stderr


def test_export_is_reused_for_other_params_but_not_for_other_settings_or_code(tmp_path):
    assert run_stages(tmp_path) == ("traced 6", "")
    assert run_stages(tmp_path, [(2, 5, 1), (4, 5, 1), (2, 5, 3)]) == ("10 traced 20 traced 30", "")
    two_devices_flag = "--xla_force_host_platform_device_count=2"
    assert run_stages(tmp_path, [(2, 5, 1), (2, 7, 1)], XLA_FLAGS=two_devices_flag) == (
        "traced 10 14",
        "",
    )
    assert run_stages(tmp_path, SALJAX_CODE_DIGEST="edited") == ("traced 6", "")


def test_cache_key_depends_on_the_core_count(monkeypatch):
    def compute_key(core_count):
        monkeypatch.setattr(executables, "count_usable_cores", lambda: core_count)
        return executables._compute_key("digest", abs, ())

    assert compute_key(2) == compute_key(2) != compute_key(16)


@pytest.mark.parametrize("pattern", ["*.export", "*-cache"])
def test_corrupt_export_or_executable_is_replaced(tmp_path, pattern):
    run_stages(tmp_path)
    (path,) = tmp_path.glob(pattern)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert [run_stages(tmp_path) for _ in range(2)] == [("traced 6", ""), ("6", "")]


def test_unwritable_cache_directory_does_not_fail_the_stage(tmp_path):
    (tmp_path / "file").touch()
    assert run_stages(tmp_path / "file" / "cache")[0] == "traced 6"


def test_full_cache_directory_does_not_fail_the_stage(tmp_path):
    size_limit_code = "import resource, sys; sys.dont_write_bytecode = True\n"
    size_limit_code += "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run_stages(tmp_path, prefix=size_limit_code)[0] == "traced 6"
    assert [path.stat().st_size for path in tmp_path.glob("*-cache")] == [100]
    assert [run_stages(tmp_path) for _ in range(2)] == [("traced 6", ""), ("6", "")]


@pytest.mark.skipif(os.name != "posix", reason="the cache must be private")
def test_second_cutout_run_skips_flax_import_and_gives_same_output(tmp_path):
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    runs, cutouts = [], []
    for name in ("first.png", "second.png"):
        flags = tmp_path / "cat.png", "--output=cutout", f"--output_file={tmp_path / name}"
        process = run_script(
            COMMAND_SCRIPT, "predict", *flags, SALJAX_CACHE_DIR=str(tmp_path / "cache")
        )
        runs.append((process.stdout.split()[-1], process.stderr))
        cutouts.append(np.array(Image.open(tmp_path / name)))
    assert runs == [("True", ""), ("False", "")]
    assert cutouts[0][..., 3].max() == 255
    np.testing.assert_array_equal(*cutouts)
