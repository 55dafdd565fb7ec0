"""Tests the LaTeX table, the curve plots and the grid of examples."""

import dataclasses
import io
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from saljax import figures
from saljax.evaluation import Result, Results, compare, sample_by_difficulty
from saljax.evaluation.reports import examples, latex, plots, tables
from saljax.scoring.map_sources import make_map_source
from saljax.scoring.result import average_runs
from saljax_common.datasets import open_dataset
from saljax_common.metrics.names import CURVE_NAMES, MATLAB_MAX_F, METRIC_NAMES


def make_result(method, value, dataset="SOD", errors=(0.0,), failures=()):
    metrics = dict.fromkeys((*METRIC_NAMES, MATLAB_MAX_F), value)
    curves = dict.fromkeys(CURVE_NAMES, np.linspace(value, value + 0.1, 256))
    ids, rows = [*map(str, range(len(errors)))], np.tile(np.array(errors)[:, None], 9)
    failure_messages = dict.fromkeys(failures, "broken")
    return Result(dataset, method, "raw", metrics, curves, ids, rows, rows, failure_messages, 0)


def test_latex_table_has_method_rows_and_marks_top_two_ranks():
    values = {"SOD": (0.1, 0.2004, 0.2001, 0.3), "ECSSD": (0.4, 0.3, 0.2, 0.1)}
    results = [
        make_result(method, value, name, failures=["0"] * (value == 0.4), errors=(0, 0))
        for name, dataset_values in values.items()
        for method, value in zip("abcd", dataset_values, strict=True)
    ]
    text = latex.format_latex_table(Results(results, ["mae", "s_measure"]))
    text = text.replace(r"\textbf", "B").replace(r"\underline", "U")
    assert [line.removesuffix(r" \\") for line in text.splitlines() if "&" in line] == [
        r" & \multicolumn{2}{c|}{SOD} & \multicolumn{2}{c}{ECSSD}",
        r"Method & MAE$\downarrow$ & S$\uparrow$ & MAE$\downarrow$ & S$\uparrow$",
        r"a & B{0.100} & 0.100 & 0.400\rlap{$^\dagger$} & 0.400\rlap{$^\dagger$}",
        r"b & U{0.200} & U{0.200} & 0.300 & B{0.300}",
        r"c & U{0.200} & U{0.200} & U{0.200} & U{0.200}",
        r"d & 0.300 & B{0.300} & B{0.100} & 0.100",
    ]
    assert "a on ECSSD, 1/2 incomplete" in text


def make_mean_result(method, values, dataset="SOD"):
    return average_runs(method, [make_result(str(value), value, dataset) for value in values])


def test_tables_and_plots_show_sd_and_dashes():
    absent = dataclasses.replace(make_result("b", np.nan, "ECSSD", [np.nan]), missing=["0"])
    means = [make_mean_result("a", (0.1, 0.2, 0.3), name) for name in ("SOD", "ECSSD")]
    results = Results([means[0], make_result("b", 0.5), means[1], absent], ["mae"])
    assert r"a & \textbf{0.200}{\tiny$\pm$0.100} & 0.200{\tiny$\pm$0.100} \\" in (
        text := latex.format_latex_table(results)
    )
    assert r"b & \underline{0.500} & -- \\" in text and "dagger" not in text
    markdown = tables.format_markdown_table(results, results.columns)
    assert "| SOD | a | 1 | **0.2000 ± 0.1000** |" in markdown and "over runs: a (3)" in markdown
    assert "| ECSSD | b | - | - |" in markdown
    assert tables.format_curves_csv(results).splitlines()[1].endswith(",0.10000000" * 4)
    rows = tables.format_per_image_csv(results).splitlines()
    assert [row.rpartition(",")[2] for row in rows[:5]] == ["run", "0.1", "0.2", "0.3", "b"]
    for axes, name in zip(
        plots.draw_curves(results, "f_measure").axes, ["SOD", "ECSSD"], strict=True
    ):
        (band,) = axes.collections
        heights = band.get_paths()[0].vertices[:, 1]
        assert (heights.min(), heights.max()) == pytest.approx((0.1, 0.4))
        assert axes.get_title() == name


def test_rank_follows_numeric_order_and_metric_direction():
    results = [
        dataclasses.replace(make_result("a", 0), scores={"hce": value, "<lambda>": value})
        for value in (100.0, 9.0, 20.0)
    ]
    hce, custom = Results(columns=["hce", lambda *_: 0]).columns
    assert [tables.get_rank(result, hce, results) for result in results] == [3, 1, 2]
    assert [tables.get_rank(result, custom, results) for result in results] == [0, 0, 0]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("metrics", [(), ("mae",), (*METRIC_NAMES, MATLAB_MAX_F)])
def test_latex_table_compiles_and_fits_page_width(metrics, tmp_path):
    names = ["[a] *b_c^d", r"\e{f}#50%&~<|>", "λ=1, Γ, e\u0301\n", "A long name w/o its MSSF"]
    results = [
        make_result(name, 0.1 * index, f"set_{dataset_index}", failures=["0"] * (index == 2))
        for dataset_index in range(5)
        for index, name in enumerate(names)
    ]
    if len(metrics) < 5:
        results[::4] = [make_mean_result(names[0], (0, 1), f"set_{index}") for index in range(5)]
    document = r"\documentclass[twocolumn]{article}\begin{document}%s\end{document}"
    table = latex.format_latex_table(Results(results, metrics))
    (tmp_path / "a.tex").write_text(document % table, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "a.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout


@pytest.mark.parametrize("plot", plots.AXIS_LABELS)
def test_curves_have_distinct_styles_and_fitted_axis_limits(plot):
    results = Results(make_result(f"m{index}", 0.7 + index / 100) for index in range(11))
    (axes,) = plots.draw_curves(results, plot).axes
    assert 0.68 < axes.get_ylim()[0] < 0.7 and 0.9 < axes.get_ylim()[1] < 0.92
    svg = io.StringIO()
    axes.figure.savefig(svg, format="svg")
    patterns = {text.partition(";")[0] for text in svg.getvalue().split("stroke-dasharray")[1:]}
    assert len(patterns) == 10  # The eleventh is solid.


def test_sample_by_difficulty_is_seeded_and_ordered_by_mae():
    errors = np.append(np.random.default_rng(0).permutation(60), np.nan)
    results = [make_result("a", 0, errors=errors), make_result("b", 0, errors=errors)]
    assert (errors[sample_by_difficulty(results, 6)] // 10).tolist() == [0, 1, 2, 3, 4, 5]
    assert sample_by_difficulty(results, 6) == sample_by_difficulty(results, 6)
    assert sample_by_difficulty([make_result("a", 0, errors=(0.3, 0.1))], 6) == [1, 0]


@pytest.mark.parametrize("has_images", [True, False])
def test_example_row_shows_image_ground_truth_and_maps(disc_dataset, tmp_path, has_images):
    dataset_directory = shutil.copytree(disc_dataset, tmp_path / "data")
    if not has_images:
        shutil.rmtree(dataset_directory / "images")
    maps_directory = shutil.copytree(disc_dataset / "masks", tmp_path / "maps")
    shutil.copy(maps_directory / "00.png", maps_directory / "07.png")
    (maps_directory / "03.png").write_text("broken")
    dataset = open_dataset(dataset_directory, need_pictures=False)
    results = compare({"Other": maps_directory}, [dataset])
    example_keys = examples.find_examples(["07", "data/03"], {"data": dataset})
    map_source = make_map_source(maps_directory, dataset, None, None)
    example_images = [examples.render_examples(results[0], map_source, example_keys)]
    titles, rows = examples.build_example_grid(results, example_images, example_keys)
    assert titles == ["Image"] * has_images + ["Ground truth", "Other"]
    assert [label for label, _ in rows] == ["07", "03"]
    expected = [dataset.mask(7) * 255, dataset.mask(0) * 255]
    expected[:0] = [np.asarray(Image.open(disc_dataset / "images/07.png"))] * has_images
    np.testing.assert_equal(rows[0][1], expected)
    np.testing.assert_equal(rows[1][1][-2:], [dataset.mask(3) * 255, [[200]]])


def test_image_grid_draws_each_array_in_its_cell():
    shapes, red_values = [(30, 40), (900, 3), (2, 700)], np.arange(6).reshape(3, 2) * 20 + 101
    rows = [
        ("", [np.full((*shape, 3), (red, 0, 0), np.uint8) for red in row])
        for shape, row in zip(shapes, red_values, strict=True)
    ]
    png = figures.encode_figure(figures.draw_image_grid(["$x^", "b"], rows))["png"]
    pixels = np.asarray(Image.open(io.BytesIO(png)))[..., :3]
    centers = [np.argwhere((pixels == (red, 0, 0)).all(-1)).mean(0) for red in red_values.flat]
    y, x = np.reshape(centers, (3, 2, 2)).T
    assert (np.diff(y, axis=1) > 100).all() and np.allclose(np.diff(x, axis=0), 246)
