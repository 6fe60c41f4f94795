"""The backend seam: a framework's values and variables, as the engine and the analyses use them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from threading import RLock
from typing import IO, Any, Protocol

from stepper.closure import Closure
from stepper.engine.formats import Original
from stepper.graph import Element, Graph, Node, State, Tensor, Value
from stepper.values.dtypes import Array


class Backend(Original, Protocol):
    """One open model: its graph, whose nodes carry their kernels, and where its variables live.

    `NumpyBackend` has all of this for numpy's arrays. Subclass it, and override what differs.
    """

    graph: Graph
    #: Feeds that came with the model, in the framework's form. The user's own replace them.
    example_feeds: dict[Tensor, Value]
    #: Whether `write` takes None. If not, a variable is initialized only by a run that stands.
    can_uninitialize: bool
    #: The importer whose `saved` module writes and reads its calls.
    saved_as: str
    #: Held by a thread that is changing the variables.
    updating: RLock

    def resolve(self, key: Any) -> Element:
        """The tensor or node that a fetch or a feed's key stands for."""

    def expand_feeds(self, feed_dict: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        """Keys and values for single tensors, where a framework's key can stand for several."""

    def check_steppable(self, closure: Closure) -> None:
        """Raise a `StepperError` if stepping these nodes would not do what the framework does."""

    def effect_inputs(self, node: Node, arguments: Sequence[Value]) -> Sequence[Value]:
        """What must be new, in numpy form, for a node that cannot be undone to fire again."""

    def to_numpy(self, value: Value) -> Value:
        """A stored value in its numpy form, sharing memory where it can."""

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        """A private copy of the user's value that is fit to be `tensor`'s, or a `StepperError`.

        `like` is the value that it replaces, if there is one.
        """

    def with_elements(self, value: Value, array: Array) -> Value:
        """A stored value like this one, on its device and in its layout, with other elements."""

    def shape_of(self, value: Value) -> tuple[int, ...] | None:
        """A stored value's shape, or None if it is no array."""

    def device_of(self, value: Value) -> str:
        """Where a stored value is, such as `cpu:0` or `cuda:1`."""

    def all_finite(self, value: Value) -> bool:
        """Whether a stored value holds no NaN and no Inf, found on the value's own device."""

    def largest_difference(self, first: Value, second: Value) -> float:
        """The largest gap between two stored values' elements, found on their own device.

        NaN equals NaN. Values of unlike shapes, and unequal integers, are infinitely apart.
        """

    def compute_wide(
        self, node: Node, arguments: Sequence[Value], known: Mapping[int, Value]
    ) -> Sequence[Value]:
        """A node's results in numpy form, computed in float64. It may raise if that cannot be.

        `known` has float64 arrays to take in the place of some of the arguments.
        """

    def spill(self, value: Value, file: IO[bytes]) -> None:
        """Write a value to a private file, keeping its device and its layout in memory."""

    def unspill(self, file: IO[bytes]) -> Value:
        """Read back what `spill` wrote. It is never given any other file."""

    def home(self, state: State) -> Hashable:
        """Where a variable lives: equal for any two backends' states that share its storage."""

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        """Each state's value, or None if it has none yet. A later `write` must not alter it."""

    def write(self, values: Mapping[State, Value]) -> None:
        """Store these values, or None to make a state uninitialized again.

        After Ctrl-C it is called again with the same values.
        """
