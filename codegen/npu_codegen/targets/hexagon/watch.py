"""Finds where float16 might overflow or make a NaN, and demands that a call's values don't.

Bounds go forward through the Graph, and hold in every call that meets the demands so far. What they
prove safe is not measured. The NPU saturates, so an overflow must be seen before an op can hide it.
"""

import math
from dataclasses import dataclass, field, replace

from npu_codegen.analysis.constants import compact, find_constants, is_constant, scalar_of, value_of
from npu_codegen.analysis.intervals import Bounds, bounds_of, constant_bounds
from npu_codegen.ir import dtypes, ops
from npu_codegen.ir.dtypes import FLOATS, DType
from npu_codegen.ir.graph import Graph, Node, Origin
from npu_codegen.ir.half import FAINT, LARGEST_HALF, LARGEST_WHOLE, SMALLEST_NORMAL
from npu_codegen.ir.ops import SELECTIONS, VIEWS
from npu_codegen.passes.demands import Demand, whole_source
from npu_codegen.targets.hexagon.half import LARGEST_DIVISOR, LOWEST_EXPONENT
from npu_codegen.targets.hexagon.integer_layers import grid_of
from npu_codegen.targets.hexagon.masks import (
    ABOVE_ABSORBING,
    ABOVE_HIDDEN,
    HIDDEN,
    MASKED,
    Masked,
    exceeds,
)
from npu_codegen.targets.hexagon.rescale import shrinkable

OVERFLOW = "a value is beyond float16's range"
TOO_SMALL = "a divisor, or the argument of a logarithm or a power, is too small for float16"
UNDEFINED = "the argument of a root, a logarithm or a power is negative, or too small for float16"
NEAR_MASK = "a value that is added to a mask is too large for the mask to hide it in float16"
COARSE = "float16 is too coarse for the size of {}"

SAFE = LARGEST_HALF - 32  # a value that has saturated is above this
PROVEN = SAFE / 1.01  # a bound leaves room for rounding
# Rounding moves the arguments of a softmax by up to 1/8 at this size, and a sine's by 1/128.
LARGEST_SCORE, LARGEST_ANGLE = 512, 32
# Scores seldom reach their limit, but a bias that is large along a row blurs all of them.
LARGEST_BIAS = 64
# The NPU's own softmax rounds its arguments again. Within this share of those limits, both
# roundings together move a weight no more than one does at the limit.
OWN_SOFTMAX_SHARE = 1 / 3
LARGEST_EXPONENTS = {"exp": 11, "expm1": 11, "exp2": 15.9}


def overflow_demands(masked: Masked) -> list[Demand]:
    graph = masked.graph
    watch = _Watch(find_constants(graph), _read_for_their_kind(graph))
    for position, node in enumerate(graph.inputs):
        if position in masked.inputs:
            watch.bounds[node], watch.mask_highs[node] = Bounds(HIDDEN, LARGEST_HALF), MASKED
        elif node.dtype in FLOATS:
            watch.bounds[node] = Bounds(-LARGEST_HALF, LARGEST_HALF)
    for node in graph.nodes:
        if node.op != "input" and node not in watch.constants:
            watch.add(node)
    for node in graph.results:
        watch.settle(node)
    shrunk = shrinkable(graph)
    return [
        replace(d, rescalable=d.reason == OVERFLOW and whole_source(d.node) in shrunk)
        for d in watch.demands
    ]


@dataclass
class _Watch:
    constants: set[Node]
    read_for_kind: set[Node]
    demands: list[Demand] = field(default_factory=list)
    bounds: dict[Node, Bounds] = field(default_factory=dict)
    # The nodes that may have overflowed unseen, with the least magnitude that would show it.
    unsettled: dict[Node, float] = field(default_factory=dict)
    # The nodes that may hold a clamped mask, with the highest value that it may have become.
    mask_highs: dict[Node, float] = field(default_factory=dict)
    after_product: set[Node] = field(default_factory=set)  # computed from a matmul or convolution
    biases: set[tuple[Node, tuple[int, ...]]] = field(default_factory=set)  # checked along axes
    origin: Origin | None = None
    shortcut: str = ""  # of the softmax that is being checked

    def add(self, node: Node) -> None:
        self.origin = node.origin
        if node.op in ("matmul", "convolution") or not self.after_product.isdisjoint(node.inputs):
            self.after_product.add(node)
        operands = [source for source in node.inputs if source.dtype in FLOATS]
        self._check_masks(node, operands)
        shown_from = self._pass_on_overflow(node, operands)
        self._check_domain(node)
        if node.dtype not in FLOATS:
            return
        if node.op == "to_floats":
            self.bounds[node] = Bounds(*grid_of(node.inputs[0]).ends)
        else:
            self.bounds[node] = bounds_of(node, list(map(self.of, node.inputs)))
        if shown_from or not (self.bounds[node].largest <= PROVEN or _only_moves(node)):
            self.unsettled[node] = shown_from or SAFE

    def of(self, node: Node) -> Bounds:
        if node not in self.bounds:
            if node in self.constants:
                self.bounds[node] = constant_bounds(node)
            else:  # `integers` keeps an integer that becomes a float within float16's range
                low, high = dtypes.limits(node.dtype)
                self.bounds[node] = Bounds(max(low, -PROVEN), min(high, PROVEN))
        return self.bounds[node]

    def settle(self, node: Node) -> None:
        if limit := self.unsettled.pop(node, None):
            self.unsettled.pop(whole_source(node), None)
            self._limit(node, -limit, limit, OVERFLOW, whole_source(node).origin)

    def require(
        self, node: Node, reason: str, low: float = -math.inf, high: float = math.inf
    ) -> None:
        self.settle(node)
        self._limit(node, low, high, reason, self.origin)

    def _limit(self, node: Node, low: float, high: float, why: str, origin: Origin | None) -> None:
        known = self.of(whole_source(node))
        needed = (low if known.low < low else -math.inf, high if known.high > high else math.inf)
        if any(map(math.isfinite, needed)):
            self.demands.append(Demand(node, why, origin, *needed))
        for same in (node, whole_source(node)):
            old = self.of(same)
            new_low, new_high = max(old.low, known.low, low), min(old.high, known.high, high)
            self.bounds[same] = replace(old, low=new_low, high=max(new_low, new_high))

    def _pass_on_overflow(self, node: Node, operands: list[Node]) -> float | None:
        """Settles the operands, but for one whose overflow would still show in `node`. That spares
        measuring both a layer and the residual sum after it."""
        open_ = [source for source in operands if source in self.unsettled]
        if node.op == "softmax":
            return None  # too high a value is its row's largest, and too low a one has no weight
        if _is_capped_relu(node):
            return None  # a value that has saturated is cut off just as the true one would be
        passed = max(open_, key=lambda source: source.serial, default=None)
        is_ceiling = node.op == "minimum" and node in self.mask_highs
        if not (node.op in ("add", "sub") or is_ceiling or _is_relu(node) or _is_view(node)):
            passed = None
        for source in open_:
            if source is not passed:
                self.settle(source)
        if passed not in self.unsettled:  # it may be a view of what was just settled
            return None
        assert passed
        if is_ceiling:
            return self.unsettled[passed]
        others = (self.of(source).largest for source in operands if source is not passed)
        shown_from = self.unsettled[passed] - sum(others)
        if shown_from < SAFE / 2 and len(set(operands)) == 2 and node.op in ("add", "sub"):
            (other,) = set(operands) - {passed}
            if self.unsettled[passed] == SAFE and other not in self.constants:
                self.require(other, OVERFLOW, -SAFE / 2, SAFE / 2)
                return SAFE / 2
        if shown_from < SAFE / 2 or node.inputs.count(passed) > 1:
            self.settle(passed)
            return None
        return shown_from

    def _check_domain(self, node: Node) -> None:
        x = node.inputs[0]
        match node.op:
            case "div" if node.dtype in FLOATS:
                self._keep_from_zero(node.inputs[1])
                self.require(node.inputs[1], OVERFLOW, -LARGEST_DIVISOR, LARGEST_DIVISOR)
            case "log" | "log2" | "log10":
                self.require(x, UNDEFINED, low=FAINT)
                self._keep_digits_before(x)
            case "log1p":
                self.require(x, UNDEFINED, low=-1 + 2**-6)
            case "sqrt":
                self.require(x, UNDEFINED, low=0)
            case "pow":
                self._check_power(x, scalar_of(node.inputs[1]))
            case "exp" | "expm1" | "exp2":
                self.require(x, OVERFLOW, high=LARGEST_EXPONENTS[node.op])
            case "sin" | "cos":
                self.require(x, COARSE.format("an angle"), -LARGEST_ANGLE, LARGEST_ANGLE)
            case "cast" if x.dtype in FLOATS and node.dtype not in FLOATS | {DType.bool}:
                reason = COARSE.format("a value that becomes an integer")
                self.require(x, reason, -LARGEST_WHOLE + 1, LARGEST_WHOLE - 1)
            case "softmax" | "log_softmax":
                self.shortcut = node.attrs.get("shortcut", "")
                self._check_rows(node)
                self._check_biases(node.inputs[0], node.attrs["axes"])

    def _check_power(self, base: Node, exponent: float | None) -> None:
        """The NPU takes 0 ** 0 for 0, and gives numbers for roots of negative ones."""
        if exponent is None or exponent % 1:
            self.require(base, UNDEFINED, low=0)
        if exponent is None or exponent <= 0:
            self._keep_from_zero(base)

    def _keep_from_zero(self, node: Node, least: float = SMALLEST_NORMAL) -> None:
        node = whole_source(node)
        known = self.of(node)
        if known.smallest < least:
            if known.low >= 0:
                self.require(node, TOO_SMALL, low=least)
            else:
                size = ops.pointwise("abs", ops.cast(node, DType.f32))
                self.demands.append(Demand(size, TOO_SMALL, self.origin, low=least))
        self._keep_digits_before(node)

    def _keep_digits_before(self, node: Node) -> None:
        """`node` must not be tiny. If it is a root or a large multiple of another value, that value
        must not be tiny either: it would have lost its digits before it was scaled up."""
        node = whole_source(node)
        numbers = [scalar_of(source) for source in node.inputs]
        others = [x for x, number in zip(node.inputs, numbers, strict=True) if number is None]
        if len(others) != 1 or others[0].dtype not in FLOATS:
            return
        number = abs(next(filter(None, numbers), 0))
        lifts = {"sqrt": True, "pow": number < 1, "mul": number > 8, "div": number < 1 / 8}
        if lifts.get(node.op):
            self._keep_from_zero(others[0], FAINT)
        elif node.op in ("add", "maximum", "abs", "neg", "slice") and number < 1 / 16:
            self._keep_digits_before(others[0])

    def _check_rows(self, softmax: Node) -> None:
        """Limits each row's largest value, which the careful softmax finds anyway."""
        (x,) = softmax.inputs
        low = max(-LARGEST_SCORE, self.mask_highs.get(x, -math.inf) - LOWEST_EXPONENT)
        if self.of(x).low >= low and self.of(x).largest <= self._for_softmax(LARGEST_SCORE):
            return
        largest = ops.reduce(x, "maximum", softmax.attrs["axes"])
        if "absorbed_rows" in softmax.attrs:
            spared = exceeds(largest, ABOVE_HIDDEN) & (largest < ABOVE_ABSORBING)
            largest = ops.where(spared, 0, largest)
        reason = COARSE.format("a softmax's arguments, or a whole row of them is masked")
        self._demand_of_softmax(Demand(largest, reason, self.origin, low, LARGEST_SCORE))

    def _for_softmax(self, limit: float) -> float:
        return limit * OWN_SOFTMAX_SHARE if self.shortcut else limit

    def _demand_of_softmax(self, demand: Demand) -> None:
        self.demands.append(demand)
        if self.shortcut:
            high = self._for_softmax(demand.high)
            low = max(demand.low, -high)
            self.demands.append(replace(demand, low=low, high=high, shortcut=self.shortcut))

    def _check_biases(self, x: Node, axes: tuple[int, ...]) -> None:
        """Limits each row's largest value in the terms of `x` that no product has made."""
        if x in self.after_product:
            if x.op == "sub":
                self._check_biases(x.inputs[0], axes)
            elif x.op in ("add", "cast", "minimum", "maximum") and x.dtype in FLOATS:
                for term in x.inputs if x.op == "add" else x.inputs[:1]:
                    self._check_biases(term, axes)
            elif x.op == "reshape" and x.inputs[0].shape[-1:] == x.shape[-1:]:
                self._check_biases(x.inputs[0], (x.inputs[0].rank - 1,))
            return
        if x.dtype not in FLOATS or (x, axes) in self.biases:
            return
        self.biases.add((x, axes))
        most = self._for_softmax(LARGEST_BIAS)
        if self.of(x).largest <= most or _is_zero_or_masked(x):
            return
        if x in self.constants:
            rows = compact(value_of(x)).max(axes)
            if ((abs(rows) <= most) | (rows <= MASKED)).all():
                return
        largest = ops.reduce(ops.unexpanded(x), "maximum", axes)
        if x in self.mask_highs:  # `_check_rows` judges a row that is masked whole
            largest = ops.where(largest > MASKED, largest, 0)
        reason = COARSE.format("a bias that is added before a softmax")
        self._demand_of_softmax(Demand(largest, reason, self.origin, -LARGEST_BIAS, LARGEST_BIAS))

    def _check_masks(self, node: Node, operands: list[Node]) -> None:
        """What is added to a clamped value must leave it far below the rest of its row."""
        for source in (*operands, node):
            if "clamped" in source.attrs:
                self.mask_highs[source] = MASKED
        masks = [source for source in operands if source in self.mask_highs]
        if "of_mask" in node.attrs and not masks:
            self.require(operands[0], NEAR_MASK, low=ABOVE_ABSORBING)
        if not masks or node.dtype not in FLOATS or node.op == "softmax":
            return
        mask_high = max(map(self.mask_highs.__getitem__, masks))
        plain = [source for source in operands if source not in self.mask_highs]
        if node.op in ("mul", "div"):
            if scale := scalar_of(plain[0]):
                mask_high = mask_high * scale if node.op == "mul" else mask_high / scale
            else:
                self.require(plain[0], NEAR_MASK, low=0)
        elif node.op == "sub":
            highest = -MASKED if node in self.read_for_kind else math.inf
            self.require(node.inputs[1], NEAR_MASK, mask_high / 2, highest)
            mask_high -= min(self.of(node.inputs[1]).low, 0)
        else:
            for source in plain if node in self.read_for_kind else ():
                if source not in self.constants:
                    self.require(source, NEAR_MASK, low=MASKED)
            if node.op == "add":
                addends = plain or operands
                for source in addends:
                    self.require(source, NEAR_MASK, high=-mask_high / 2)
                mask_high += max(0, *(self.of(source).high for source in addends))
        self.mask_highs[node] = mask_high


def _read_for_their_kind(graph: Graph) -> set[Node]:
    """The nodes that lead to a test of which kind of mask a value is (see `masks.LEVELS`). An
    ordinary value in them must not be so low that the test takes it for a mask."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if "of_mask" in node.attrs or (node in found and node.op not in ("matmul", "softmax")):
            found.update(source for source in node.inputs if source.dtype in FLOATS)
    return found


def _is_zero_or_masked(node: Node) -> bool:
    if is_constant(node):
        values = compact(value_of(node))
        return bool(((values == 0) | (values <= MASKED)).all())
    parts = [source for source in node.inputs if source.dtype in FLOATS]
    if node.op == "mul":  # (1 - keep) * finfo.min
        return any("clamped" in source.attrs for source in parts)
    return node.op in SELECTIONS and bool(parts) and all(map(_is_zero_or_masked, parts))


def _is_relu(node: Node) -> bool:
    return node.op == "maximum" and scalar_of(node.inputs[1]) == 0


def _is_capped_relu(node: Node) -> bool:
    cap = scalar_of(node.inputs[1]) if node.op == "minimum" else None
    return cap is not None and 0 < cap < SAFE / 2 and _is_relu(node.inputs[0])


def _is_view(node: Node) -> bool:
    stays_float = node.op == "cast" and {node.dtype, node.inputs[0].dtype} <= FLOATS
    return node.op in VIEWS or stays_float


def _only_moves(node: Node) -> bool:
    """Whether the result is no larger than the operands."""
    selects = node.op in ("reduce", "pool") and node.attrs["kind"] != "sum"
    return selects or _is_view(node) or node.op in SELECTIONS | {"scatter", "abs", "neg"}
