"""The variables that a function may update: keeping their values, and putting them back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.private import context
from stepper.importers.tensorflow.watching.definitions import Definition
from stepper.importers.tensorflow.watching.rewriting import Functions, all_of, passes
from stepper.interrupts import despite_interrupts


class Updated:
    """Each method takes a call's flat inputs, among which are the variables' handles."""

    def __init__(self, concrete: Any, inputs: Sequence[Any]) -> None:
        only_read = set(private.only_read(concrete.graph))
        self._places = [
            place
            for place, given in enumerate(inputs)
            if place not in only_read and is_variable(given)
        ]
        self._functions = Functions()
        held = (private.handle_data(inputs[place]).shape_and_type[0] for place in self._places)
        dtypes = [tf.as_dtype(each.dtype) for each in held]
        self._reader, self._screen = (self._define(dtypes, screens) for screens in (False, True))

    def _define(self, dtypes: Sequence[Any], screens: bool) -> bytes:
        function = Definition()
        function.proto.signature.name, function.proto.signature.is_stateful = "variables", True
        handles = [function.add_argument(tf.resource) for _ in dtypes]
        results = [
            function.add("ReadVariableOp", [handle], dtype=dtype)[0]
            for handle, dtype in zip(handles, dtypes, strict=True)
        ]
        if screens:
            floats = filter(function.is_float, results)
            results = [all_of(function, [passes(function, ref, "finite") for ref in floats])]
        for ref in results:
            function.add_result(ref)
        return self._functions.add(function).encode()

    def __bool__(self) -> bool:
        return bool(self._places)

    def _handles(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[place] for place in self._places]

    def have_values(self, inputs: Sequence[Any]) -> list[bool]:
        """Whether each is initialized."""
        return [bool(tf.raw_ops.VarIsInitializedOp(resource=h)) for h in self._handles(inputs)]

    def read(self, inputs: Sequence[Any]) -> list[Any]:
        """Their values. TensorFlow copies one only when it goes on to update the variable."""
        return run(self._reader, self._handles(inputs), len(self._places)) if self else []

    def are_finite(self, inputs: Sequence[Any]) -> bool:
        """False also if a sum of their values overflows."""
        return not self or bool(run(self._screen, self._handles(inputs), 1)[0])

    def write(self, inputs: Sequence[Any], values: Sequence[Any]) -> None:
        """Give them all these values, wherever Ctrl-C lands."""
        despite_interrupts(partial(_assign, self._handles(inputs), values))


def _assign(handles: Sequence[Any], values: Sequence[Any]) -> None:
    for handle, value in zip(handles, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def is_variable(given: Any) -> bool:
    """Whether an eager tensor is a variable's handle, initialized or not."""
    return given.dtype == tf.resource and "tensorflow::Var" in str(given)


_call_function = context.Context.call_function


def run(name: bytes, inputs: Sequence[Any], count: int) -> list[Any]:
    """The `count` results of a function, from a call that is not taken for the program's."""
    return _call_function(context.context(), name, list(inputs), count) or []
