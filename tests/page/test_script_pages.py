"""What the page shows for scripts, wherever their finding is made."""

from pathlib import Path

import pytest

from tests.page.reading import boxes, having, numbers, parsed, part, text
from tests.support import EXAMPLES, python

NATIVE = """\
import os, multiprocessing, stepper as st
KEY = "kept out of the page"

def work():
    x = st.constant([1.0, -1.0], name="x")
    y = st.log(x, name="y")
    st.Session().run(y)

os.makedirs("elsewhere", exist_ok=True)
os.chdir("elsewhere")
"""


def test_the_page_is_where_it_was_asked_for_and_has_only_the_guilty_line(run, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "kept out of the page")
    Path("job.py").write_text(NATIVE + "work()\n")
    done = run("check", Path("job.py").absolute())
    (source,) = having(done.page, "code")
    assert [text(each) for each in source.iter("i")] == ["6"]
    assert text(having(source, "named")[0]) == '6 y = st.log(x, name="y")'
    assert "kept out" not in done.path.read_text("utf-8")


def test_a_finding_in_another_process_has_its_values(tmp_path):
    start = "child = multiprocessing.get_context('fork').Process(target=work, name='worker')"
    (tmp_path / "job.py").write_text(f"{NATIVE}{start}\nchild.start()\nchild.join()\n")
    arguments = "check", "job.py", "--html", "page.html", "--", "--key=kept out"
    assert python("-m", "stepper", *arguments, cwd=tmp_path).returncode == 1
    html = (tmp_path / "page.html").read_text("utf-8")
    page = parsed(html)
    assert "process worker" in text(part(page, "facts")) and numbers(page) == ["0", "NaN"]
    assert "kept out" not in html


def test_a_script_with_no_call_gets_a_page_that_cannot_tell(run):
    Path("idle.py").write_text("pass\n")
    done = run("check", "idle.py")
    assert done.status == 2 and text(done.page.find(".//h1")).startswith("Cannot tell")
    assert [*done.page.iter("section")] == []


def test_two_scripts_show_both_lines(run):
    for name, op in {"a.py": "add", "b.py": "multiply"}.items():
        lines = ["import stepper as st", "x = st.constant([2.0, 3.0])", f"y = st.{op}(x, x)"]
        Path(name).write_text("\n".join([*lines, "st.Session().run(y)"]))
    done = run("diff", "a.py", "b.py")
    lines = [text(each) for each in having(done.page, "code")]
    assert lines == ["3 y = st.multiply(x, x)", "3 y = st.add(x, x)"]
    assert numbers(done.page) == ["4", "9"]


def test_training_has_its_history(run):
    pytest.importorskip("torch")
    done = run("check", EXAMPLES / "train.py")
    assert boxes(done.page)["div"][-1] == "1 NaN" and numbers(done.page)[2] == "NaN"
    loss, gradients, _ = part(done.page, "history").iter("figure")
    points = [each.split(",") for each in having(loss, "series")[0].get("d")[1:-2].split()]
    # The script prints a loss of 1.15 at step 5 and of 0.15 at step 10, and fails at 12.
    assert len(points) == 12 and float(points[4][1]) < float(points[9][1])
    assert len(having(gradients, "overflow")) == 1


def test_under_a_loss_scaler_the_values_are_those_that_the_report_rests_on(run):
    pytest.importorskip("torch")
    Path("scaled.py").write_text(
        "import torch\n"
        "w = torch.nn.Parameter(torch.tensor([0.0, 4.0]))\n"
        "optimizer, scaler = torch.optim.SGD([w], lr=0.1), torch.amp.GradScaler('cpu')\n"
        "scaler.scale(w.sqrt().sum()).backward()\n"
        "scaler.step(optimizer)\n"
        "scaler.update()\n"
    )
    done = run("check", "scaled.py")
    assert numbers(done.page) == ["Inf", "0.25"]
    assert "with a loss scale of 1" in text(part(done.page, "graph"))
