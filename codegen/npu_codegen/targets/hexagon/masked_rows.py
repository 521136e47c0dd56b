"""What eager gives for a row that one ordinary number, such as -1e4, masks whole.

Left padding makes such rows. Added in float32, -1e4 leaves the scores their differences. -1e9
rounds small scores away, as -65504 does in float16, and so the weights become equal.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from npu_codegen.analysis.constants import compact, is_constant, scalar_of, value_of
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node
from npu_codegen.ir.half import LARGEST_HALF
from npu_codegen.ir.ops import SELECTIONS
from npu_codegen.targets.hexagon.checks import ABSORBS

MASKED = -4096  # a value below this is a mask
DIGITS = {DType.f32: 24, DType.f16: 11, DType.bf16: 8}  # binary ones
# Steps between sums that are this fine change no weight by more than 0.4%.
FINE_STEP = 2**-7
# Steps that are this coarse round away the scores of most models.
COARSE_STEP = 32


@dataclass(frozen=True)
class SoleMask:
    """A softmax whose arguments are masked by `source` and by -inf, and by nothing else."""

    source: Node  # an input, or a constant with one value below MASKED
    number: float | None  # that value
    dtype: DType  # in which eager rounds the sum
    total: Node | None  # the sum of the scores and the mask. None if the mask replaces them
    mask_at: int = 0  # among the operands of `total`

    def below(self, step: float) -> float:
        """Below this value, neighbouring sums are at least `step` apart."""
        return -step * 2 ** (DIGITS[self.dtype] - 1)

    @property
    def keeps_scores(self) -> bool:
        """For an input, whether some of its values may."""
        return bool(self.total) and (self.number or MASKED) > self.below(2 * FINE_STEP)

    @property
    def rounds_away(self) -> float:
        """The magnitude up to which scores are lost in the sum, or else 0."""
        if not self.total:
            return math.inf
        if self.number is None:
            return COARSE_STEP / 2
        step = _step_at(self.number, self.dtype)
        return step / 2 if step >= COARSE_STEP / 4 else 0


def find_sole_masks(
    graph: Graph, masks: Container[Node], constants: Container[Node]
) -> dict[Node, SoleMask]:
    """By softmax. A source is left out unless all its softmaxes treat it alike."""
    sources: dict[Node, set[Node]] = {}  # the finite masks that a node is computed from
    pure: set[Node] = set()  # the nodes that hold their one source's values unchanged
    for node in (node for node in graph.nodes if node in masks):
        if node.op == "input" or node in constants:
            numbers = _numbers(node)
            sources[node] = {node} if numbers != [] else set()
            if numbers is None or (len(numbers) == 1 and numbers[0] > ABSORBS):
                pure.add(node)
            continue
        masked = [x for x in node.inputs if sources.get(x)]
        sources[node] = set().union(*(sources[x] for x in masked))
        if len(sources[node]) == 1 and pure.issuperset(masked):
            (source,) = sources[node]
            by_keep = node.op == "mul" and (scalar_of(masked[0]) or 0) < MASKED
            if (by_keep or node.op in SELECTIONS) and _fits(source, node.dtype):
                pure.add(node)
    softmaxes = [node for node in graph.nodes if node.op == "softmax"]
    found = {node: _sole_mask(node.inputs[0], sources, pure) for node in softmaxes}
    kinds: dict[Node, set[tuple[DType, bool] | None]] = {}
    for softmax, sole in found.items():
        for source in sources.get(softmax.inputs[0], ()):
            kind = (sole.dtype, sole.total is None) if sole else None
            kinds.setdefault(source, set()).add(kind)
    return {node: sole for node, sole in found.items() if sole and len(kinds[sole.source]) == 1}


def _sole_mask(x: Node, sources: dict[Node, set[Node]], pure: Container[Node]) -> SoleMask | None:
    if len(sources.get(x, ())) != 1:
        return None
    (source,), dtype = sources[x], DType.f32
    number = next(iter(_numbers(source) or ()), None)
    while x not in pure:
        masked = [operand for operand in x.inputs if sources.get(operand)]
        if len(masked) != 1 or not _fits(source, x.dtype):
            return None
        dtype = min(dtype, x.dtype, key=DIGITS.__getitem__)
        if x.op == "add" and masked[0] in pure:
            return SoleMask(source, number, dtype, x, x.inputs.index(masked[0]))
        others = [y for y in x.inputs if y.dtype in FLOATS and y is not masked[0]]
        hides = x.op == "where" and scalar_of(others[0]) == -math.inf
        if not (hides or (x.op in ("cast", "reshape") and x.shape[-1:] == masked[0].shape[-1:])):
            return None
        x = masked[0]
    return SoleMask(source, number, dtype, None) if number else None


def _numbers(source: Node) -> list[float] | None:
    """A constant's finite values below MASKED."""
    if not is_constant(source):
        return None
    values = compact(value_of(source))
    return np.unique(values[(values < MASKED) & (values > -np.inf)]).tolist()


def _fits(source: Node, dtype: DType) -> bool:
    """Whether a cast to `dtype` leaves the mask as it is."""
    if dtype in (source.dtype, DType.f32):
        return dtype in DIGITS
    return dtype in DIGITS and all(
        number % _step_at(number, dtype) == 0 and (dtype != DType.f16 or number >= -LARGEST_HALF)
        for number in _numbers(source) or [math.nan]
    )


def _step_at(number: float, dtype: DType) -> float:
    """From `number` to its neighbour on the side of zero."""
    return math.ldexp(1, math.frexp(math.nextafter(number, 0))[1] - DIGITS[dtype])
