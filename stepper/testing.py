"""Assertions for unit tests. A failure's message is the report."""

from __future__ import annotations

from typing import Any

from stepper.api import check, diff


def assert_finite(*args: Any, **kwargs: Any) -> None:
    """Fail if `st.check`, given these `args` and `kwargs`, has a finding or cannot tell.

    >>> st.testing.assert_finite(sess, st.log(1.0))
    >>> st.testing.assert_finite(sess, st.log(-1.0, name="y"))
    Traceback (most recent call last):
    AssertionError: NaN starts at node "y" (Log)...
    """
    __tracebackhide__ = True
    if not (report := check(*args, **kwargs)).ok:
        raise AssertionError(str(report))


def assert_same(*args: Any, **kwargs: Any) -> None:
    """Fail if `st.diff`, given these `args` and `kwargs`, has a finding or cannot tell.

    >>> st.testing.assert_same({"y": np.ones(2)}, {"y": np.ones(2)})
    >>> st.testing.assert_same({"y": np.ones(2)}, {"y": np.zeros(2)})
    Traceback (most recent call last):
    AssertionError: ... first differ in y...
    """
    __tracebackhide__ = True
    if not (report := diff(*args, **kwargs)).ok:
        raise AssertionError(str(report))
