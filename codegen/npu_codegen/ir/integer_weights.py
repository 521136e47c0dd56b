"""A frozen, quantized matrix, for a device that builds its weights into its programs.

It is the constant op `integer_weight`. Passes see it as the floats that it stands for, and a
renderer takes its integers. Both read it a block of rows at a time, so no large copy is made.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Node, TensorType

BLOCK = 1 << 20  # elements


@dataclass(frozen=True, eq=False, repr=False)  # `simplify` tells attributes apart by their repr
class IntegerWeight:
    """The operands of a `dequantize`, with a row for each output and its groups along the rows."""

    stored: np.ndarray
    scale: np.ndarray  # [rows, groups]
    zero_point: np.ndarray | None  # likewise
    low: int
    high: int
    packed: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.stored), self.stored.shape[1] * (2 if self.packed else 1)

    @property
    def group(self) -> int:
        return self.shape[1] // self.scale.shape[1]

    @property
    def bits(self) -> int:
        return 4 if self.high - self.low < 16 else 8

    @property
    def _middle(self) -> int:
        """What to subtract from the integers so that they are signed ones of `bits`."""
        half = 2 ** (self.bits - 1)
        return 0 if -half <= self.low and self.high < half else self.low + half

    def as_node(self) -> Node:
        return Node("integer_weight", (), TensorType(DType.f32, self.shape), {"weight": self})

    def rows(self, chosen: slice) -> "IntegerWeight":
        zero_point = None if self.zero_point is None else self.zero_point[chosen]
        return replace(
            self, stored=self.stored[chosen], scale=self.scale[chosen], zero_point=zero_point
        )

    def blocks(self) -> Iterator["IntegerWeight"]:
        step = max(BLOCK // self.shape[1], 1)
        return (self.rows(slice(start, start + step)) for start in range(0, self.shape[0], step))

    def integers(self) -> np.ndarray:
        """Signed, one to a byte, as [rows, groups, group]."""
        grouped, shift = self.stored.reshape(*self.scale.shape, -1), -self._middle
        if self.packed:
            grouped, shift = np.concatenate([grouped & 15, grouped >> 4], -1), shift + self.low
        return (grouped.view(np.uint8) + np.uint8(shift % 256)).view(np.int8)

    @functools.cached_property
    def zeros(self) -> np.ndarray | None:
        """Which of `integers` stands for zero in each group. None if that is always 0."""
        given = np.zeros((), np.int64) if self.zero_point is None else self.zero_point
        zeros = given.astype(np.int64) - self._middle
        return np.broadcast_to(zeros, self.scale.shape) if zeros.any() else None

    def floats(self) -> np.ndarray:
        values = self.integers().astype(np.float32)
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values *= self.scale[..., None]
        return values.reshape(self.shape)

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        ends = np.array([(x.min(), x.max()) for x in map(IntegerWeight.floats, self.blocks())])
        return float(ends.min()), float(ends.max())


def two_to_a_byte(nibbles: np.ndarray) -> np.ndarray:
    """Neighbours along the last axis share a byte, with the first in its low four bits."""
    unsigned = nibbles.view(np.uint8)
    return (unsigned[..., ::2] & 15) | (unsigned[..., 1::2] << 4)


def integer_weight_of(node: Node, transposed: bool = False) -> IntegerWeight | None:
    """The weight that `node` is, or is the transpose of, but for rounding to a half."""
    while (node.op == "cast" and node.dtype in FLOATS) or (node.op == "permute" and node.rank == 2):
        transposed ^= node.op == "permute"
        node = node.inputs[0]
    return node.attrs["weight"] if node.op == "integer_weight" and not transposed else None


def weight_read_by(node: Node) -> IntegerWeight | None:
    """The weight that `node` multiplies by as a linear layer, or takes rows of as an embedding."""
    if node.op == "matmul":
        return integer_weight_of(node.inputs[1], transposed=True)
    is_lookup = node.op == "gather" and node.attrs["axis"] == 0 and len(node.inputs) == 2
    return integer_weight_of(node.inputs[0]) if is_lookup else None
