import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from launch.dispatch import dispatch_command
from saljax.registry import WEIGHTS_DIRECTORY
from saljax_common.metrics import METRIC_NAMES
from tests import device_job
from tests.dataset_files import MASK, save_array, write_dataset_files
from tests.figure_stub import skip_figure_encoding

UNSAFE_NAME = "=<b>$x^_&|50%"


def run_evaluate(**flags):
    return dispatch_command(["evaluate", *(f"--{name}={value}" for name, value in flags.items())])


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


@pytest.fixture
def no_figures(monkeypatch):
    skip_figure_encoding(monkeypatch)


@pytest.fixture(scope="module")
def report_directory(disc_dataset, tmp_path_factory):
    """The outputs of three methods. One has a name that needs escaping, and one a corrupt map."""
    root = tmp_path_factory.mktemp("report")
    for name, shift in (("exact", 0), (UNSAFE_NAME, 6), ("broken", 2)):
        for path in (disc_dataset / "masks").iterdir():
            save_array(root / name / path.name, np.roll(Image.open(path), shift, 1))
    (root / "broken/04.png").write_text("broken")
    maps = ",".join(str(root / name) for name in (UNSAFE_NAME, "exact", "broken"))
    assert (
        run_evaluate(dataset=disc_dataset, maps=maps, protocol="raw", output_dir=root / "out") == 1
    )
    return root / "out"


def test_results_json_has_documented_keys_and_values(report_directory):
    summary = read_results(report_directory)
    assert (summary["format"], summary["protocol"]["name"]) == (1, "raw")
    shifted, exact, broken = summary["results"]
    assert list(exact)[:12] == ["dataset", "method", "images", *METRIC_NAMES]
    assert [exact[key] for key in ("dataset", "images", "mae", "max_f")] == ["discs", 12, 0, 1]
    assert (broken["images"], broken["complete"], list(broken["failures"])) == (11, False, ["04"])
    low, high = shifted["intervals"]["mae"]
    assert low < shifted["mae"] < high
    comparison = summary["comparisons"][0]
    assert comparison["difference"] == pytest.approx(-shifted["mae"])
    assert comparison["p_value"] < 0.01


def test_outputs_state_protocol_and_incomplete_results(report_directory):
    for name in ("per_image.csv", "curves.csv", "table.md", "table.tex", "report.html"):
        text = (report_directory / name).read_text(encoding="utf-8")
        assert re.search(r"\braw\b", text) and "incomplete" in text, name
    for plot in ("precision_recall", "f_measure", "examples"):
        pdf = (report_directory / f"{plot}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/FontFile2" in pdf and b"/Type3" not in pdf
        with Image.open(report_directory / f"{plot}.png") as image:
            assert np.ptp(image) == 255
    rows = list(csv.DictReader((report_directory / "per_image.csv").read_text().splitlines()))
    assert len(rows) == 36 and rows[28]["mae"] == "" and "04.png" in rows[28]["error"]
    mean = np.mean([float(row["mae"]) for row in rows[:12]])
    assert mean == pytest.approx(read_results(report_directory)["results"][0]["mae"])


def test_tables_mark_best_values_and_escape_names(report_directory):
    markdown, latex, html, per_image = (
        (report_directory / name).read_text(encoding="utf-8")
        for name in ("table.md", "table.tex", "report.html", "per_image.csv")
    )
    assert markdown.count("**") == 20 and "| exact | 12 | **0.0000** |" in markdown
    assert r"=&lt;b&gt;\$x^\_&amp;\|50%" in markdown
    assert r"exact & \textbf{0.000}" in latex
    assert r"=\textless{}b\textgreater{}\$x\textasciicircum{}\_\&\textbar{}50\%" in latex
    assert f"discs,'{UNSAFE_NAME}," in per_image
    assert UNSAFE_NAME not in html and "=&lt;b&gt;$x" in html
    url_prefixes = re.findall(r'(?:src|href)="(.{5})', html)
    assert set(url_prefixes) == {"data:"} and len(url_prefixes) == 1 + 3 + 3 * 6 * 3


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_report_table_sorts_in_browser(report_directory, tmp_path):
    click_script = """<script>
      const [header, orders] = [document.querySelectorAll("#scores th button")[3], []];
      for (const _ of [1, 2]) {
        header.click();
        orders.push([...scores.tBodies[0].rows].map(row => row.cells[1].textContent[0]).join(""));
      }
      const areImagesLoaded = () => [...document.images].every(image => image.naturalWidth);
      onload = () => document.title = orders + " " + areImagesLoaded();
    </script>"""
    page = tmp_path / "report.html"
    page.write_bytes((report_directory / "report.html").read_bytes() + click_script.encode())
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" if os.geteuid() == 0 else ""
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    command.append(page.as_uri())
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "<title>eb=,=be true</title>" in browser.stdout


def test_model_metrics_equal_those_of_its_predicted_maps(
    disc_dataset, tmp_path, capsys, no_figures
):
    dataset = shutil.copytree(disc_dataset, tmp_path / "data")
    with Image.open(dataset / "images/00.png") as image:
        image.resize((1200, 1000)).save(dataset / "images/00.png")
    rgba = np.dstack([np.full((40, 48, 3), 99, np.uint8), np.tri(40, 48, dtype=np.uint8) * 255])
    save_array(dataset / "images/01.png", rgba)
    write_dataset_files(dataset, "images/extra.jpg")
    maps = tmp_path / "maps"
    command = ["predict", str(dataset / "images"), "--model=rbd", f"--output_dir={maps}"]
    assert dispatch_command(command) == 0
    assert run_evaluate(dataset=dataset, model="rbd", maps=maps, output_dir=tmp_path) == 0
    model_result, maps_result = read_results(tmp_path)["results"]
    assert model_result == maps_result | {"method": "rbd"}
    stdout = capsys.readouterr().out
    assert f"{model_result['mae']:.4f}" in stdout and "skipped 1 without a mask" in stdout


def test_flags_set_method_names_metrics_and_examples(disc_dataset, tmp_path, capsys):
    path_with_equals = shutil.copytree(disc_dataset / "masks", tmp_path / "lr=0.1")
    maps = f"{path_with_equals},w/o MSSF={path_with_equals},α=2={disc_dataset}/masks"
    flags = {"scores": "s_measure,mae", "examples": "discs/03,07.png", "output_dir": tmp_path}
    assert run_evaluate(dataset=disc_dataset, model="Prior=rbd", maps=maps, **flags) == 0
    results = read_results(tmp_path)["results"]
    assert [result["method"] for result in results] == ["Prior", "lr=0.1", "w/o MSSF", "α=2"]
    assert set(METRIC_NAMES) < set(results[0])
    assert capsys.readouterr().out.splitlines()[0].split()[-3:] == ["Images", "S", "MAE"]
    for name in ("table.md", "table.tex", "report.html"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert "MAE" in text and "maxF" not in text, name
    with Image.open(tmp_path / "examples.png") as image:
        assert (image.width // 240, image.height // 200) == (6, 2)


def test_layout_flags_and_mask_encoding_reach_results_and_cache(tmp_path, capsys, no_figures):
    write_dataset_files(tmp_path, "rgb/a.jpg rgb/b.jpg alpha/b.png")
    for path in ("alpha/a.png", "maps/a.png"):
        save_array(tmp_path / path, np.uint8(MASK) * 204)
    (tmp_path / "ids.txt").write_text("a\n")
    names = {"image_dir": "rgb", "mask_dir": "alpha", "ids": "ids.txt", "maps": "maps"}
    flags = {flag: tmp_path / name for flag, name in names.items()}
    flags |= {"output_dir": tmp_path / "out", "protocol": "raw", "scores": "mae,sad"}
    for encoding, error in (("binary", 0.2), ("soft", 0)):
        assert run_evaluate(**flags, mask_encoding=encoding) == 0
        (result,) = read_results(tmp_path / "out")["results"]
        assert (result["images"], result["mask_encoding"]) == (1, encoding)
        expected = [error * MASK.mean(), error * MASK.sum() / 1000]
        assert [result["mae"], result["sad"]] == pytest.approx(expected, abs=1e-7)
        assert capsys.readouterr().err.count(f"mask_encoding={encoding}") == 1


def test_results_are_not_written_until_all_shards_finish(
    disc_dataset, tmp_path, capsys, no_figures
):
    flags = {"dataset": disc_dataset, "maps": disc_dataset / "masks", "output_dir": tmp_path}
    assert run_evaluate(**flags, shard="1/3") == run_evaluate(**flags, shard="0/3") == 0
    assert not (tmp_path / "results.json").exists() and not capsys.readouterr().out
    assert run_evaluate(**flags) == 0
    assert "8 of 12 images done" in capsys.readouterr().err
    assert read_results(tmp_path)["results"][0]["images"] == 12


def test_last_shard_reports_failures_of_other_shards(disc_dataset, tmp_path, no_figures):
    maps = shutil.copytree(disc_dataset / "masks", tmp_path / "maps")
    (maps / "00.png").write_text("broken")
    flags = {"dataset": disc_dataset, "maps": maps, "output_dir": tmp_path / "out"}
    assert run_evaluate(**flags, shard="0/2") == run_evaluate(**flags, shard="1/2") == 1
    assert list(read_results(tmp_path / "out")["results"][0]["failures"]) == ["00"]


def test_metrics_are_null_if_no_map_is_readable(tmp_path):
    dataset = write_dataset_files(tmp_path / "dataset", "img/a.jpg gt/a.png")
    (write_dataset_files(tmp_path / "maps", "a.png") / "a.png").write_text("broken")
    assert run_evaluate(dataset=dataset, maps=tmp_path / "maps", output_dir=tmp_path) == 1
    assert read_results(tmp_path)["results"][0]["mae"] is None


def test_two_hosts_with_four_devices_match_single_device(disc_dataset, tmp_path, no_figures):
    with socket.socket() as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        port = port_probe.getsockname()[1]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "SALJAX_COORDINATOR": f"127.0.0.1:{port}",
        "SALJAX_PROCESSES": "2",
    }
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.device_job", disc_dataset, tmp_path / "two"],
            env=environment | {"SALJAX_PROCESS_ID": str(index)},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(2)
    ]
    try:
        assert device_job.run_evaluation(disc_dataset, tmp_path / "one") == 0
        logs = [host.communicate(timeout=240)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], logs
    assert all(
        "4 devices" in log and log.count(" images in ") == log.count(": 6 images in") == 1
        for log in logs
    )
    assert ["Protocol" in log for log in logs] == [True, False]
    assert read_results(tmp_path / "two") == read_results(tmp_path / "one")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "nowhere"}, "'nowhere' is not a directory"),
        ({"maps": "nowhere"}, "not a directory of maps"),
        ({"maps": ""}, "--maps is empty"),
        ({"model": "rdb"}, "did you mean rbd"),
        ({"model": "masks=rbd"}, "Two methods are called 'masks'"),
        ({"maps": WEIGHTS_DIRECTORY / "bsfe"}, "is a model, not a directory of maps"),
        ({"maps": "=nowhere"}, "NAME=MODEL or NAME=DIR, got '=nowhere'"),
        ({"scores": "mae,maxf"}, "did you mean max_f"),
        ({"examples": "03,99"}, "No image '99' in discs"),
        ({"output_dir": __file__}, "Cannot write"),
    ],
)
def test_invalid_flag_prints_one_line_error(disc_dataset, tmp_path, capsys, flags, message):
    valid_flags = {"dataset": disc_dataset, "maps": disc_dataset / "masks", "output_dir": tmp_path}
    assert run_evaluate(**valid_flags | flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
