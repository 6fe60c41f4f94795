"""What the page shows for model files, folders of feeds and saved calls."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from stepper.analysis.report import Report
from stepper.page.document import page_of
from tests.onnx_support import LOOP
from tests.page.reading import LOG, boxes, feeds, having, numbers, parsed, part, save, text
from tests.support import python, stepper

BAD, GOOD = [0.5, 4, -1, 50], [1, 2, 3, 4]
SECTIONS = ("graph", "elements", "history", "plan", "ranking")


def test_a_nan_is_shown_with_its_inputs_its_path_and_its_elements(run):
    done = run("check", save(LOG), "--feeds", feeds(x=BAD))
    assert done.status == 1 and done.out.endswith("Wrote page.html.\n")
    assert text(done.page.find(".//h1")) == done.out.splitlines()[0]
    drawn = boxes(done.page)
    assert drawn["x"][-1] == "-1 to 50" and drawn["shifted"][-1] == "-2 to 100"
    assert drawn["logged_node"] == ["Log", "float32 (4,)", "1 NaN"]
    assert [*drawn][-2:] == ["a_node", "y_node"] and "1 more" in text(part(done.page, "graph"))
    assert [each.text for each in done.page.iter("li")] == [
        f"{name}_node" for name in ("logged", "a", "b", "y")
    ]
    assert numbers(done.page) == ["0", "2.08", "NaN", "4.61"]


def test_values_in_a_loop_are_those_of_the_pass_that_the_report_names(run):
    done = run("check", save(LOOP), "--feed", "n=5", "--feed", "x=[1, 2]")
    assert "pass 3" in text(part(done.page, "facts"))
    drawn = boxes(done.page)
    assert (drawn["count"][-1], drawn["left"][-1]) == ("3", "0")
    assert numbers(done.page) == ["-Inf"]


def test_a_node_that_fails_has_inputs_and_no_value(run):
    source = "g (float[4] x, int64[1] i) => (float[1] y) { z = Gather (x, i)\n y = Neg (z) }"
    done = run("check", save(source), "--feeds", feeds(x=GOOD), "--feed", "i=[9]")
    drawn = boxes(done.page)
    assert (drawn["i"][-1], drawn["z_node"], drawn["y_node"]) == ("9", ["Gather", "fails"], ["Neg"])
    assert part(done.page, "elements") is None


def test_a_clean_page_has_no_values(run):
    done = run("check", save(LOG), "--feeds", feeds(x=GOOD))
    assert done.status == 0 and text(having(done.page, "verdict")[0]) == "Clean"
    assert [name for name in SECTIONS if part(done.page, name) is not None] == []


def test_a_verdict_that_rests_on_made_up_inputs_says_so(run):
    done = run("check", save(LOG))
    assert done.status == 2 and text(having(done.page, "verdict")[0]) == "Cannot tell"
    assert "This rests on made-up inputs: x." in text(part(done.page, "notes"))


def test_of_a_folder_the_page_shows_the_feed_that_the_report_names(run):
    os.mkdir("feeds")
    feeds("feeds/a.npz", x=GOOD), feeds("feeds/b.npz", x=BAD), feeds("feeds/c.npz", x=GOOD)
    done = run("check", save(LOG), "--feeds", "feeds")
    assert "That is b.npz. 1 of 3 files fail" in text(part(done.page, "notes"))
    assert numbers(done.page) == ["0", "2.08", "NaN", "4.61"]


def test_a_saved_call_gives_the_same_drawing_and_json_stays_json(run):
    first = run("check", save(LOG), "--feeds", feeds(x=BAD), "--save", "call", "--json")
    assert json.loads(first.out)["node"] == "logged_node"
    assert boxes(run("check", "call").page) == boxes(first.page) != {}


def scaled(path, factors):
    source = "g (float[4] x) => (float[4] y) { z = Mul (x, w)\n y = Neg (z) }"
    return save(source, path, w=np.float32(factors))


def test_diff_shades_the_elements_that_differ(run):
    sides = scaled("a.onnx", [1, 1, 1, 1]), scaled("b.onnx", [1, 3, 1, 1.25])
    done = run("diff", *sides, "--feeds", feeds(x=GOOD))
    assert numbers(done.page) == ["1", "6", "3", "5"]
    cells = having(part(done.page, "elements"), "off")
    assert [(int(c.get("x")) // int(c.get("width")), c.get("opacity")) for c in cells] == [
        (1, "1.0"),
        (3, "0.4"),
    ]


def test_diff_of_two_archives_has_a_heat_map_and_no_graph(run):
    done = run("diff", feeds("a.npz", t=GOOD), feeds("b.npz", t=[1, 2, 7, 4]))
    assert numbers(done.page) == ["1", "2", "7", "4"] and part(done.page, "graph") is None


@pytest.mark.parametrize("given", ["feeds", "feeds/a.npz"])
def test_precision_lists_its_plan_and_marks_the_modules(run, given):
    source = """g (float[4] x) => (float[4] y) {
        big = Mul (x, x)\n root = Sqrt (big)\n y = Neg (root) }"""
    model = save(source, names=["/norm/Mul", "/norm/Sqrt", "/head/Neg"])
    os.mkdir("feeds")
    feeds("feeds/a.npz", x=[1, 2, 300, 1000])
    done = run("precision", model, "--to", "float16", "--feeds", given, "--json")
    rows = [text(row) for row in part(done.page, "plan").iter("tr")][1:]
    assert [row.split()[0] for row in rows] == json.loads(done.out)["keep"] != []
    assert f"norm {len(rows)} in float32" in text(part(done.page, "modules"))


def test_a_quantised_model_has_its_ranking(run):
    from onnxruntime.quantization import quantize_dynamic

    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(16, 16)).astype(np.float32) for name in "vw"}
    source = "g (float[4, 16] x) => (float[4, 16] y) { h = MatMul (x, v)\n y = MatMul (h, w) }"
    quantize_dynamic(save(source, **weights), "int8.onnx")
    done = run("diff", "model.onnx", "int8.onnx", "--json")
    rows = [text(row).split()[:2] for row in part(done.page, "ranking").iter("tr")][1:]
    ranking = json.loads(done.out)["ranking"]
    assert rows == [[row["reference"], f"{row['output_db']:.1f}"] for row in ranking] != []


def test_the_tables_give_a_layers_module_and_where_an_output_is_worst():
    figures = dict.fromkeys(("output_db", "local_db", "total_db"), 9.0)
    shares = dict.fromkeys(("weight_share", "activation_share"), 0.5)
    report = Report(False, "Too noisy.", "mismatch", quantised="candidate")
    report.ranking = [{"node": "q", "reference": "mm", "module": "h.0.mlp", **figures, **shares}]
    report.outputs = [{"tensor": "y", "snr_db": 3.0, "measured_on": "centred rows", "axis": 1}]
    page = parsed(page_of(report, None, "title"))
    assert "mm h.0.mlp" in text(part(page, "ranking"))
    assert "y 3.0 dB without the offset that it has along axis 1" in text(part(page, "outputs"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("model.onnx", "must end in .html"),
        ("x.npz", "must end in .html"),
        ("link.html", "model.onnx: its name must end in .html"),
        ("missing/page.html", "No such file"),
        ("folder.html", "not a regular file"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(tmp_path, monkeypatch, name, reason):
    monkeypatch.chdir(tmp_path)
    before = Path(save(LOG)).read_bytes()
    os.symlink("model.onnx", "link.html")
    os.mkdir("folder.html")
    done = stepper("check", "model.onnx", "--feeds", feeds(x=BAD), "--html", name)
    assert (done.status, done.out) == (2, "") and reason in done.err
    assert Path("model.onnx").read_bytes() == before


def test_the_command_line_starts_without_the_page():
    code = "import sys, stepper.cli; print({'jinja2', 'stepper.page'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
