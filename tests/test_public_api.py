"""Every public function describes its arguments, and has an example that prints what it shows."""

import doctest
import inspect
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import stepper as st

NAMESPACES = ["", "math", "nn", "ragged", "random", "strings", "testing", "train"]
#: Methods that are not for users. They have no underscore because other parts of stepper call them.
INTERNAL = {
    *("as_element", "fill", "graph_as_default", "run_by", "start", "wide_kernel", "wrap"),
    # NodeStepper's, for the prompt.
    *("check_open", "computed", "drop_overrides", "feed_types", "go_to", "is_dirty", "knows"),
    *("locate", "locate_node", "locate_tensor", "overrides", "run_for", "run_to_end"),
    *("stored", "view"),
    # Report's, for the analyses.
    *("at", "cannot_tell", "parting"),
}
#: Users get these from stepper and never construct one, so their arguments are not described.
RETURNED_ONLY = [st.Operation, st.Report, st.Tensor, st.TensorShape]


def defined_in(owner, package):
    """The functions and classes of a module or a class that come from this package."""
    return {
        name: member
        for name, member in inspect.getmembers(owner, callable)
        if name in getattr(owner, "__all__", [name])
        and not name.startswith("_")
        and (getattr(member, "__module__", None) or "").startswith(package)
    }


def public_api():
    """Each public function, class and method, under the first of its names."""
    found = {}
    for prefix in NAMESPACES:
        module = getattr(st, prefix, st)
        reexports = module in (st, st.train)
        for name, member in defined_in(module, "stepper" if reexports else module.__name__).items():
            found.setdefault(member, f"{prefix}.{name}".lstrip("."))
    for owner in [*filter(inspect.isclass, found)]:
        for name, method in defined_in(owner, "stepper").items():
            # What a native graph inherits from the engine's is for importers.
            if name not in INTERNAL and method.__module__ != "stepper.graph":
                found.setdefault(method, f"{found[owner]}.{name}")
    return {name: member for member, name in found.items()}


PUBLIC = public_api()


def undescribed(member):
    """The arguments that the docstring names neither as `this` nor under "Args:"."""
    text = (inspect.getdoc(member) or "").partition(">>>")[0]
    names = [] if member in RETURNED_ONLY else inspect.signature(member).parameters
    return [n for n in names if n != "self" and not re.search(rf"`{n}`|^    {n}: ", text, re.M)]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_arguments_are_described(name):
    assert undescribed(PUBLIC[name]) == []


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_an_example_and_it_holds(name, tmp_path, monkeypatch, typing):
    text = inspect.getdoc(PUBLIC[name]) or ""
    for framework in re.findall(r"^>>> import (\w+)$", text, re.M):
        pytest.importorskip(framework)
    typing(*re.findall(r"# At the prompt: (.*)", text))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stepper.build.graphs._global_graph", st.Graph())
    # The default graph cannot be reset inside a session's block.
    with nullcontext() if name == "reset_default_graph" else st.Session() as sess:
        names = {"st": st, "np": np, "sys": sys, "sess": sess}
        test = doctest.DocTestParser().get_doctest(text, names, name, None, None)
        assert any(example.want for example in test.examples), "No example shows a result."
        failures = []
        doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(
            test, out=failures.append
        )
    assert not failures, "".join(failures)


def test_the_manual_offers_nothing_that_is_left_out_as_internal():
    manual = (Path(__file__).parent.parent / "docs" / "python-api.md").read_text()
    offered = set(re.findall(r"`(\w+)\(", manual.partition("## NodeStepper")[2]))
    assert {"cont", "make_callable"} <= offered
    assert offered.isdisjoint(INTERNAL)
