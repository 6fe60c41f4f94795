"""A small part of the benchmark of verdicts, and that it counts each kind of miss."""

import numpy as np
import pytest

import stepper as st

for library in ("torch", "transformers", "onnxruntime"):
    pytest.importorskip(library)

from benchmarks.verdicts import judge, portable, rows_of  # noqa: E402
from benchmarks.verdicts.conversions import Native, Torch, by_torchscript  # noqa: E402
from benchmarks.verdicts.families import build  # noqa: E402
from benchmarks.verdicts.judging import Tally  # noqa: E402


@pytest.mark.filterwarnings("ignore")
def test_no_verdict_on_a_detector_and_its_export_is_wrong():
    module = Torch(*build("detector's head"))
    models, tallies = {"a": module, "b": by_torchscript(module)}, (Tally("check"), Tally("diff"))
    judge("detector's head", models, [("a", "b"), ("b", "a")], *tallies, each=2)
    assert all(row.met for tally in tallies for row in rows_of(tally))


@pytest.mark.parametrize(
    ("report", "outcomes"),
    [
        (st.Report(True, "The models agree."), {"false clean": 1}),
        (st.Report(False, "They part.", node="x"), {"false alarm": 1, "wrong place": 1}),
        (st.Report.cannot_tell("no reason"), {"cannot tell": 2}),
    ],
)
def test_a_wrong_verdict_is_counted(monkeypatch, report, outcomes):
    monkeypatch.setattr(st, "diff", lambda *models: report)
    model, tally = Native(*portable.written_out("encoder")), Tally("diff")
    tally.healthy("healthy", model, model)
    tally.faulty("faulty", model, model, count=1, random=np.random.default_rng(0))
    assert tally == {"healthy": 1, "planted": 1, "faults": 1, **outcomes}
    assert not all(row.met for row in rows_of(tally))
