"""A quick part of benchmarks/replay.py."""

import pytest

pytest.importorskip("transformers")
pytest.importorskip("expecttest")

from benchmarks import replay


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "bert", "t5", "resnet", "wav2vec2", "mamba"])
def test_training_steps_replay_bit_for_bit_and_are_clean(name):
    assert list(replay.training_faults(name)) == []


def test_a_sample_of_torchs_operators_replays_bit_for_bit():
    calls = replay.operator_calls(samples_each=1, share=0.25)
    outcomes = [(name, replay.replay_outcome(call)) for name, call in calls]
    assert [name for name, outcome in outcomes if outcome == "wrong"] == []
    assert sum(outcome == "same" for _, outcome in outcomes) > 300
    assert sum(outcome == "named" for _, outcome in outcomes) < 5
