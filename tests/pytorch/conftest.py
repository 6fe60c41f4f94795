import importlib.util

import numpy as np
import pytest

import stepper as st

if importlib.util.find_spec("torch"):
    import torch
    from torch.utils import _pytree as pytree


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def module_of():
    """Makes a module from a function of `self` and the inputs, and from its children."""

    def make(forward, **attributes):
        module = type("Net", (torch.nn.Module,), {"forward": forward})()
        for name, value in attributes.items():
            setattr(module, name, value)
        return module

    return make


@pytest.fixture
def assert_same():
    """Checks stepper's flat values against torch's nested ones, bit for bit."""

    def check(found, expected):
        expected = [leaf for leaf in pytree.tree_leaves(expected) if leaf is not None]
        assert len(found) == len(expected)
        for value, wanted in zip(found, expected, strict=True):
            value, wanted = (
                each.numpy(force=True) if torch.is_tensor(each) else np.asarray(each)
                for each in (value, wanted)
            )
            np.testing.assert_array_equal(value, wanted, strict=True)

    return check


@pytest.fixture
def step_through():
    """Steps a session one node at a time, and gives its outputs."""

    def run(session, feeds=None, **options):
        with st.NodeStepper(session, feed_dict=feeds, **options) as stepper:
            while not stepper.at_end:
                stepper.step()
            return stepper.cont()

    return run
