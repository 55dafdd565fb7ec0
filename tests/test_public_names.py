"""Checks that the public names exist, that they have types, and that their doctests pass."""

import doctest
import functools
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import saljax

ROOT = Path(__file__).parents[1]
PACKAGES = ("saljax", "bsfe_jax", "deepshallow_jax", "common/saljax_common")
SOURCE_FILES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
NAMES_WITH_DOCTESTS = """
    load load_weights from_network explain train export open_dataset score mean_scores slic
    evaluate compare profile register_metric cutout mask overlay refine thumbnail boxes
    Model.apply Model.from_function
    metrics.mae metrics.f_measure metrics.e_measure metrics.s_measure
""".split()  # noqa: SIM905


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("common", "__init__"))


def resolve_attribute(package, dotted_name):
    return functools.reduce(getattr, dotted_name.split("."), package)


@pytest.mark.parametrize(
    "name", [get_module_name(path) for path in SOURCE_FILES if ">>> " in path.read_text()]
)
def test_docstring_examples_run(name, example_directory):
    failure_count, example_count = doctest.testmod(importlib.import_module(name))
    assert example_count and not failure_count


@pytest.mark.parametrize("name", NAMES_WITH_DOCTESTS)
def test_main_functions_have_a_doctest(name):
    assert ">>> " in resolve_attribute(saljax, name).__doc__


def test_documented_names_are_importable():
    texts = [
        path.read_text() for path in (*SOURCE_FILES, ROOT / "README.md", *ROOT.glob("docs/*.md"))
    ]
    pattern = r"`(?:help\()?((?:saljax|bsfe_jax|deepshallow_jax))\.([\w.]*\w)"
    names = set(re.findall(pattern, "\n".join(texts)))
    assert len(names) > 15
    for package, dotted_name in names:
        resolve_attribute(importlib.import_module(package), dotted_name)


def test_examples_import_nothing_internal():
    for path in ROOT.glob("examples/own_*.py"):
        assert not re.search(r"saljax_common|(from|import) (saljax|\w+_jax)\.", path.read_text())


def test_user_scripts_pass_mypy():
    scripts = ["tests/users_script.py", *map(str, ROOT.glob("examples/own_*.py"))]
    command = [sys.executable, "-m", "mypy", *scripts]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
