"""How an importer describes a quantised op. A code is a number stored as a place on a grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stepper.graph import Tensor


class Coded(NamedTuple):
    """A tensor of codes, whose real values are `(codes - zero_point) * scale`."""

    codes: Tensor
    #: None if the node is not told the scale, or if the codes are packed.
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    #: The axis that several scales lie along, and how many elements share one in a block.
    axis: int = 1
    block_size: int = 0
    #: The bits of each code, if several are packed into a byte.
    bits: int | None = None


class QuantisedOp(NamedTuple):
    """What a node that takes or gives codes does to real values."""

    #: `quantize`, `dequantize`, or the word in `traits` of the float op that it stands for.
    word: str
    takes: Sequence[Coded] = ()
    #: Its output, if that is codes. Sums of products of codes have no scale.
    gives: Coded | None = None
    #: A float input that it rounds by itself, to 8 bits over the input's own range.
    rounds: Tensor | None = None
    #: Whether it also rounds values that never leave it.
    rounds_within: bool = False

    @property
    def is_conversion(self) -> bool:
        """Whether it only turns real values into codes, or back."""
        return self.word in ("quantize", "dequantize")
