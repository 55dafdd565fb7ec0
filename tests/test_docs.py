"""Runs the examples in the documentation, and checks its links."""

import re
import shlex
from pathlib import Path

import pytest

from launch.dispatch import dispatch_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, example_directory):
    namespace = {"__name__": "example"}
    for block in read_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


def test_readme_commands_run(example_directory):
    lines = "".join(read_code_blocks(PAGES[0], "sh")).splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("saljax")]
    assert {command[0] for command in commands} == {"predict", "evaluate", "train"}
    for command in commands:
        short_run_flags = ["--steps=2", "--batch_size=2"] if command[0] == "train" else []
        assert dispatch_command(command + short_run_flags) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in slugs
