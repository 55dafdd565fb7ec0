"""Tests which existing files an evaluation replaces."""

import json
import shutil

import pytest

from saljax.evaluation import outputs
from saljax_common import hashing
from saljax_common.errors import UsageError
from saljax_common.runtime import files, manifest

SUMMARY = {"format": 1, "protocol": {"beta_squared": 0.3}, "complete": True}
CONTENTS = {
    "results.json": json.dumps(SUMMARY | {"results": [], "comparisons": []}).encode(),
    "examples.png": b"examples",
    "table.tex": b"table",
}


@pytest.fixture
def write_outputs(monkeypatch):
    """Returns a function that writes `CONTENTS` with a suffix, and calls `on_render` first."""

    def write(directory, suffix=b"", overwrite=False, on_render=lambda: None):
        def render_outputs(*_):
            on_render()
            return {name: content + suffix for name, content in CONTENTS.items()}

        monkeypatch.setattr(outputs, "_render_outputs", render_outputs)
        outputs.check_output_directory(directory, overwrite)
        outputs.write_outputs(directory, [], [], [], overwrite)

    return write


def test_copy_without_hidden_files_is_replaced_unless_edited(tmp_path, write_outputs):
    write_outputs(tmp_path / "a")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    write_outputs(copy, b" ")
    assert {path.name for path in copy.iterdir()} == {*CONTENTS, manifest.MANIFEST_FILE}
    for _ in range(2):  # Replacing an edit once does not make the same edit replaceable.
        (copy / "table.tex").write_text("edited")
        with pytest.raises(UsageError, match=r"replace \S+table.tex, which"):
            write_outputs(copy)
        write_outputs(copy, overwrite=True)


def test_file_edited_during_evaluation_is_preserved(tmp_path, write_outputs):
    write_outputs(tmp_path)
    with pytest.raises(UsageError, match=r"table\.tex"):
        write_outputs(tmp_path, on_render=lambda: (tmp_path / "table.tex").write_text("edited"))
    assert (tmp_path / "table.tex").read_text() == "edited"


def test_outputs_stay_replaceable_after_an_interrupt(tmp_path, write_outputs, monkeypatch):
    write_outputs(tmp_path)
    write_bytes = files.write_bytes

    def write_until_table(path, content):
        if path.name == "table.tex":
            raise KeyboardInterrupt
        write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_bytes", write_until_table)
        write_outputs(tmp_path, b" ")
    write_outputs(tmp_path, b"  ")
    assert (tmp_path / "table.tex").read_bytes() == b"table  "


def test_outputs_without_a_manifest_are_moved_aside(tmp_path, write_outputs, caplog):
    for name, content in CONTENTS.items():
        (tmp_path / name).write_bytes(content)
    write_outputs(tmp_path, b" ")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("previous-1/*")} == CONTENTS
    assert "previous-1" in caplog.text


def test_hidden_manifest_of_an_earlier_release_detects_edits(tmp_path, write_outputs):
    for name, content in CONTENTS.items():
        (tmp_path / name).write_bytes(content)
    digests = map(hashing.hash_bytes, CONTENTS.values())
    (tmp_path / ".saljax-written").write_text("\n".join(digests))
    (tmp_path / "table.tex").write_text("edited")
    with pytest.raises(UsageError, match=r"replace \S+table.tex, which"):
        write_outputs(tmp_path)
