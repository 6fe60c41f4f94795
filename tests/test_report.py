"""A report as JSON and through pickle."""

import json
import pickle

import numpy as np

import stepper as st


def test_a_numpy_number_in_a_field_becomes_json():
    report = st.Report(True, "The models agree.", min_snr=np.float64(0), ranking=[])
    assert json.dumps(report.to_dict()).startswith(
        '{"ok": true, "summary": "The models agree.", "min_snr": 0.0, "notes": ['
    )
    assert pickle.loads(pickle.dumps(report)) == report


def test_the_sections_come_in_one_order_in_flat_json():
    fields = {
        "cause": "log of 0",
        "harmless": 1,
        "paired": 2,
        "agreeing_calls": 3,
        "to": "float16",
        "snr_db": 4.0,
        "run": 5,
        "made_up": ["x"],
        "when_saved": "Clean.",
    }
    report = st.Report(True, "Clean.", **dict(reversed(fields.items())))
    assert [*report.to_dict()] == ["ok", "summary", *fields, "notes"]
