import importlib
import json
import shutil
from pathlib import Path

import pytest

from tests.figure_stub import skip_figure_encoding


@pytest.fixture
def main(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("reproduce_deepshallow").main


def test_tiny_run_reports_ablations_and_missing_datasets(main, tmp_path):
    main(["--tiny", f"--output_dir={tmp_path}", "--set=seed=3"])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [result["method"] for result in results] == ["RBD", "Deep only", "DS", "DSM"]
    assert len({result["mae"] for result in results}) == 4
    for workdir in ("deep_shallow", "deep_only"):
        assert json.loads((tmp_path / workdir / "config.json").read_text())["seed"] == 3
    page = (tmp_path / "paper.md").read_text()
    assert f"| DSM | {results[3]['mae']:.4f} |" + " not run |" * 7 in page
    assert "| DSM, paper (full datasets) | 0.0610 | 0.0648 |" in page
    assert (tmp_path / "mae.png").exists() and (tmp_path / "precision_recall.png").exists()


def test_bundled_model_is_compared_with_baseline_that_lacks_a_dataset(
    main, disc_dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    skip_figure_encoding(monkeypatch)
    for name in ("ECSSD", "sod"):
        for subdirectory in ("images", "masks"):
            Path("data", name, subdirectory).mkdir(parents=True)
            for path in sorted((disc_dataset / subdirectory).iterdir())[:2]:
                shutil.copy(path, Path("data", name, subdirectory))
    shutil.copytree("data/sod/masks", "baseline/SOD")
    monkeypatch.setitem(importlib.import_module("reproduction_page").FULL_DATASET_SIZES, "SOD", 2)
    main(["--data=data", "--maps=a|$b_=baseline"])
    page = Path("reproduced_deepshallow/paper.md").read_text()
    assert "| ECSSD (2 of 1,000) † |" in page and "| SOD (2) |" in page
    assert "† Not the full dataset" in page
    assert r"| a\|\$b\_ |" + " not run |" * 5 + " 0.0000 |" in page
    assert 'Omitted: "Deep only"' in page and "bundled `deepshallow-resnet18`" in page
    links = [line[:-1].split("(")[1] for line in page.splitlines() if line.startswith("![")]
    assert "SOD/examples.png" in links
    assert all(Path("reproduced_deepshallow", link).is_file() for link in links)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=.", "--set=size=64"], "add --train"),
        (["--tiny", "--maps=absent"], "not a directory"),
        (["--tiny", "--output_dir=."], "paper.md already exists"),
    ],
)
def test_invalid_flags_exit_and_preserve_existing_report(
    main, tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    Path("paper.md").write_text("# Deep-Shallow draft")
    with pytest.raises(SystemExit) as error:
        main(flags)
    assert message in f"{error.value} {capsys.readouterr().err}"
    assert Path("paper.md").read_text() == "# Deep-Shallow draft"
