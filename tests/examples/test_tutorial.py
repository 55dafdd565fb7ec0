"""Runs the commands of docs/tutorial.md at a toy size, in this process."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from launch.dispatch import dispatch_command
from tests import toy
from tests.figure_stub import skip_figure_encoding

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text("utf-8")
TOY_FLAGS = {  # Each of these saves tracing and compiling, which take most of the time.
    "train": ["--set=augment=false", "--set=shallow=none", "--set=optimizer=sgd"],
    "profile": ["--seconds=0", "--batch_size=1"],
}


def read_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.M | re.S)


def expand_commands(script):
    """Returns the arguments of each call of saljax in a Bash script."""
    script = "saljax() { printf '%s\\t' \"$@\"; echo; }\n" + script
    output = subprocess.check_output(["bash", "-eu", "-c", script], text=True)
    return [line.split("\t")[:-1] for line in output.splitlines()]


def test_tutorial_produces_tables_of_three_seeds(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    skip_figure_encoding(monkeypatch)
    monkeypatch.setattr(sys, "path", [*sys.path])
    request.addfinalizer(lambda: sys.modules.pop("parts", None))
    for seed, name in enumerate(("DUTS-TR", "HRSOD-TR", "ECSSD", "SOD")):
        toy.write_disc_dataset(Path("data", name), 3, seed)
    shutil.copytree("data/SOD/masks", "maps/PiCANet/SOD")
    Path("parts.py").write_text(*read_code_blocks("python"))
    script = "".join(read_code_blocks("sh"))
    script = re.sub("^STEPS=.*", "STEPS=2 SIZE=32 BATCH_SIZE=2", script, flags=re.M)
    for command in expand_commands(script):
        assert dispatch_command(command + TOY_FLAGS.get(command[0], [])) == 0, command

    results = json.loads(Path("paper/results.json").read_text())["results"]
    assert [result["images"] for result in results] == [3, 3, 0, 3, 3, 3]
    ours, rival = results[-2:]
    assert [run["run"] for run in ours["runs"]] == ["seed1", "seed2", "seed3"]
    assert ours["sd"]["area_error"] > 0
    assert (rival["method"], rival["boundary_iou"]) == ("PiCANet", 1)
    assert rival["area_error"] < 1e-7  # The map's mean is rounded to float32.
    table = Path("paper/table.tex").read_text()
    assert table.count(r"{\tiny$\pm$") == 8 and "PiCANet & -- & -- & -- & --" in table
    assert f"{ours['mae']:.4f} ± {ours['sd']['mae']:.4f}" in Path("paper/report.html").read_text()
    best, last = json.loads(Path("ablation/results.json").read_text())["results"]
    assert best["mae"] == last["mae"] != ours["runs"][0]["mae"] and last["tta"] == "flip"
    _, profile = csv.DictReader(Path("paper/profile.csv").read_text().splitlines())
    assert profile["size"] == "32" and float(profile["flops"]) > float(profile["params"]) > 0
