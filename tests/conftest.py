import os
import re
from pathlib import Path

import hypothesis
import pytest

ROOT = Path(__file__).resolve().parents[1]
CACHE_DIRECTORY = ROOT / ".pytest_cache" / "saljax"
os.environ.setdefault("SALJAX_CACHE_DIR", str(CACHE_DIRECTORY))
os.environ.setdefault("NUMBA_CACHE_DIR", str(CACHE_DIRECTORY / "numba"))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE_DIRECTORY / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# Compilation dominates the tests' time, and this halves it. test_bundled_models.py turns it off.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--allowed-skips",
        type=lambda path: Path(path).resolve(),
        help="A file of regular expressions. A skip fails unless its reason matches one of them.",
    )


def fail_unlisted_skip(report, config):
    """Changes a skipped report to a failure, if --allowed-skips does not list its reason."""
    path = config.getoption("allowed_skips")
    if path and report.skipped:
        reason = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
        patterns = [line for line in path.read_text().splitlines() if line and line[0] != "#"]
        if not any(re.search(pattern, reason) for pattern in patterns):
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "failed", f"{reason}: not listed in {path}."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unlisted_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_unlisted_skip((yield), collector.config)


@pytest.fixture(scope="session")
def benchmark_directory():
    """The optional directory of research datasets, next to the checkout."""
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the benchmark datasets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def disc_dataset(tmp_path_factory):
    """A small dataset. It is shared, so tests must not modify it."""
    from tests import toy

    return toy.write_disc_dataset(tmp_path_factory.mktemp("data") / "discs")


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Changes to a temporary directory with the files that the documented examples read."""
    from PIL import Image
    from skimage import data

    from tests import toy

    monkeypatch.chdir(tmp_path)
    for name in ("my_masks", "data/ECSSD"):
        toy.write_disc_dataset(tmp_path / name, 4)
    (tmp_path / "photos").mkdir()
    Image.fromarray(data.chelsea()).save("cat.jpg")
    for name in ("astronaut", "coffee"):
        Image.fromarray(getattr(data, name)()).save(f"photos/{name}.jpg")
