"""Assertions for unit tests. A failure's message is the report."""

from __future__ import annotations

from typing import Any

from stepper.api import check, diff


def assert_finite(*args: Any, **kwargs: Any) -> None:
    """Fail if `st.check`, given the same arguments, has a finding or cannot tell."""
    __tracebackhide__ = True
    if not (report := check(*args, **kwargs)).ok:
        raise AssertionError(str(report))


def assert_same(*args: Any, **kwargs: Any) -> None:
    """Fail if `st.diff`, given the same arguments, has a finding or cannot tell."""
    __tracebackhide__ = True
    if not (report := diff(*args, **kwargs)).ok:
        raise AssertionError(str(report))
