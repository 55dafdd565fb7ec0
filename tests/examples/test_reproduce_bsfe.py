import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.figure_stub import skip_figure_encoding


@pytest.fixture
def script(monkeypatch):
    skip_figure_encoding(monkeypatch)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("reproduce_bsfe")


def test_tiny_run_reports_ablations_and_missing_datasets(script, tmp_path):
    script.main(["--tiny", f"--output_dir={tmp_path}"])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    mae_by_method = {result["method"]: result["mae"] for result in results}
    assert len(set(mae_by_method.values())) == 8
    page = (tmp_path / "paper.md").read_text()
    assert f"| BSFE | {mae_by_method['BSFE']:.4f} |" + " not run |" * 4 in page
    assert "| ECSSD, touching (0) | ECSSD, the rest (4) |" in page
    assert f"| BSFE | not run | {mae_by_method['BSFE']:.4f} |" in page
    assert "With compact's algorithm 1" in mae_by_method and "| ECSSD (4 of 1,000) † |" in page
    assert (tmp_path / "examples.pdf").exists() and (tmp_path / "stages.png").exists()
    assert (tmp_path / "max_f.png").exists() and (tmp_path / "precision_recall.png").exists()


def test_variants_of_bundled_model_cover_both_presets(script):
    models = script.build_variants("bsfe", None, {})
    assert list(models)[-2:] == ["BSFE", "With paper's algorithm 1"]
    overridden_models = script.build_variants("bsfe", None, {"smoothness": "3"})
    assert overridden_models["BSFE"].fingerprint != models["BSFE"].fingerprint


def test_touches_border_uses_one_percent_margin(script):
    assert script.touches_border(np.pad(np.ones((9, 9), bool), ((100, 3), (200, 191))))
    assert not script.touches_border(np.pad(np.ones((9, 9), bool), ((100, 4), (200, 191))))
