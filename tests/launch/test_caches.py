import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from launch import caches

SCRIPT = """
from launch.command import Command, main

def run_command(values, arguments):
    import jax, matplotlib, numpy
    from saljax_common.metrics.weighted_f_measure import _compute_column_distances as kernel
    matplotlib.get_cachedir()
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    assert (int(jax.jit(lambda x: x * x)(7)), int(jax.jit(lambda x: x + x)(7))) == (49, 14)
    kernel(numpy.ones((2, 2), bool))
    print("/jax/compilation_cache/cache_hits" in events, bool(kernel.stats.cache_hits))
    return 0

main(Command("try", "", lambda values: None, run_command))
"""


@pytest.fixture
def fallback_directory(tmp_path, monkeypatch):
    """Makes HOME unwritable, even for root, and returns the expected fallback cache directory."""
    prefixes = ("SALJAX_CACHE", "XDG_", "MPLCONFIG", "JAX_COMPILATION", "JAX_PERSIS", "NUMBA_CACHE")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"saljax-{os.getuid()}"


def run_scripts(process_count):
    """Runs `SCRIPT` in concurrent processes, and returns each stdout, stderr and exit status."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[2]
    processes = [subprocess.Popen(command, cwd=root, **options) for _ in range(process_count)]
    return [(*process.communicate(), process.returncode) for process in processes]


def test_caches_work_without_home_and_corrupt_entry_is_reported_in_one_line(fallback_directory):
    assert [status for *_, status in run_scripts(2)] == [0, 0]
    assert run_scripts(1) == [("True True\n", "", 0)]
    for pattern, expected_status in (("jax/*/*-cache", 0), ("numba/*/*.nbc", 1)):
        for entry in fallback_directory.glob(pattern):
            os.truncate(entry, 100)
        ((_, stderr, status),) = run_scripts(1)
        assert status == expected_status
        assert (
            f"delete the directory {fallback_directory / pattern.split('/')[0]}"
            in stderr.splitlines()[-1]
        )
        assert len(stderr.splitlines()) == 1 + expected_status  # JAX's entries are still corrupt.


@pytest.mark.parametrize("relative_path", ["shared", "shared/private"])
def test_directory_writable_by_other_users_is_rejected(
    fallback_directory, tmp_path, monkeypatch, relative_path
):
    (tmp_path / "shared/private").mkdir(0o700, parents=True)
    (tmp_path / "shared").chmod(0o777)
    monkeypatch.setenv("SALJAX_CACHE_DIR", str(tmp_path / relative_path))
    assert caches.find_cache_directory() == fallback_directory
    (fallback_directory / "numba").chmod(0o770)
    assert caches.find_cache_directory() is None


def test_cache_directory_is_the_first_usable_candidate(fallback_directory, tmp_path, monkeypatch):
    assert caches.find_cache_directory() == fallback_directory
    monkeypatch.setenv("HOME", str(tmp_path))
    assert caches.find_cache_directory() == tmp_path / ".cache" / "saljax"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert caches.find_cache_directory() == tmp_path / "xdg" / "saljax"
    monkeypatch.setenv("SALJAX_CACHE_DIR", str(tmp_path / "custom"))
    assert caches.find_cache_directory() == tmp_path / "custom"


@pytest.mark.parametrize(
    "name", ["NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"]
)
def test_user_variables_are_preserved_and_jax_variables_disable_exports(
    fallback_directory, monkeypatch, name
):
    monkeypatch.setattr(os, "environ", {**os.environ, name: "custom"})
    caches.configure_caches()
    assert os.environ[name] == "custom"
    assert ("SALJAX_CODE_DIGEST" in os.environ) == (name == "NUMBA_CACHE_DIR")


def test_compilation_error_is_not_reported_as_a_cache_error():
    with pytest.raises(numba.TypingError) as error_info:
        numba.njit(lambda: object())()
    assert caches.describe_cache_error(error_info.value) is None
