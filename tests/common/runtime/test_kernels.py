import os
import shutil
import subprocess
import sys
from pathlib import Path

import saljax_common
from saljax_common.runtime.kernels import compile_kernel

SCRIPT = """
from saljax_common.metrics.probe import get_threshold
print(get_threshold(0.125), bool(get_threshold.stats.cache_hits))
"""
PROBE = """
from saljax_common.metrics import formulas
from saljax_common.runtime.kernels import compile_kernel

@compile_kernel
def get_threshold(mean):
    return formulas.compute_adaptive_threshold(mean)
"""
OVERRIDE = """
@register_jitable
def compute_adaptive_threshold(mean):
    return {}
"""


def test_editing_code_that_a_kernel_inlines_invalidates_its_cache_entry(tmp_path):
    package = tmp_path / "saljax_common"
    shutil.copytree(Path(saljax_common.__file__).parent, package)
    (package / "metrics/probe.py").write_text(PROBE)
    (package / "probe_formulas").mkdir()
    formulas_path = package / "metrics/formulas.py"
    dependency_path = package / "probe_formulas/offsets.py"

    def run_after_appending(path, text):
        with path.open("a") as file:
            file.write(text)
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    assert run_after_appending(formulas_path, "") == "0.25 False"
    assert run_after_appending(formulas_path, "# A comment.\n") == "0.25 True"
    dependency_path.write_text(
        "from numba.extending import register_jitable\n" + OVERRIDE.format(3)
    )
    statement = "from saljax_common.probe_formulas.offsets import compute_adaptive_threshold\n"
    assert run_after_appending(formulas_path, statement) == "3 False"
    assert run_after_appending(dependency_path, OVERRIDE.format(4)) == "4 False"


def test_kernel_runs_without_a_cache_directory():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # Numba cannot cache code that has no file.
    assert compile_kernel(namespace["double"])(21) == 42
