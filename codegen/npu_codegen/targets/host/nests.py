"""A loop nest as threaded C++ whose innermost loops the C++ compiler vectorises.

Work is cut into units: a point of the outer loops, and for long loops a chunk of the last one.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from npu_codegen.ir.loops import Buffer, Expr, Nest, is_plain_load, walk
from npu_codegen.ir.ops import CHECKS, FLOAT_FUNCTIONS, identity_of
from npu_codegen.ir.sizes import nominal, product
from npu_codegen.passes.loop_order import arrange
from npu_codegen.targets.host.expressions import Statements, address_code, literal, size_code

SIMD = "#pragma omp simd"
POINTWISE_CHUNK = 2048
COLUMN_CHUNK = 64
# Loops over fewer elements find them in the L2 cache.
MIN_FETCHED, FETCH_STEPS = 1 << 17, 8
# Independent partial results along a row, enough to hide the latency of an add.
ROW_LANES = 32
# A long row takes more at a time, since each run of them has a cost of its own.
LONG_ROW, LONG_ROW_LANES = 2048, 256
COMBINE = {"sum": "add", "prod": "mul", "maximum": "maximum", "minimum": "minimum"}


@dataclass(frozen=True)
class Loops:
    nest: Nest
    pointers: Mapping[Buffer, str]

    @property
    def reductions(self) -> list[Expr]:
        return [expr for expr in walk(self.nest.value) if expr.op == "reduce"]

    def size(self, axis: int) -> str:
        return size_code(self.nest.shape[axis])

    def statements(self, axis: int | None, known: Mapping[Expr, tuple[str, bool]]) -> Statements:
        counters = [f"n{axis}" for axis in range(len(self.nest.shape))]
        return Statements(self.pointers, counters, axis, dict(known))

    def around(self, axes: range, body: list[str]) -> list[str]:
        heads = [f"for (i64 n{a} = 0; n{a} < {self.size(a)}; ++n{a}) {{" for a in axes]
        return [*(heads or ["{"]), *body, *["}"] * max(1, len(axes))]


def render_nest(nest: Nest, pointers: Mapping[Buffer, str], prelude: list[str]) -> list[str]:
    """Statements that run `nest`. `prelude` declares the pointers and sizes in each thread."""
    loops = Loops(arrange(nest), pointers)
    last = loops.nest.outer - 1
    if not nest.inner:
        chunk, unit = POINTWISE_CHUNK, _pointwise(loops)
    elif _rows_are_adjacent(loops.nest):
        chunk, unit = COLUMN_CHUNK, _across_rows(loops)
    else:
        chunk, unit = 1, _along_row(loops)

    units = f"{size_code(product(loops.nest.shape[:last]))} * ceil_div({loops.size(last)}, {chunk})"
    position = [
        f"const i64 chunks = ceil_div({loops.size(last)}, {chunk});",
        f"const i64 begin = unit % chunks * {chunk};",
        f"const i64 count = lesser<i64>({chunk}, {loops.size(last)} - begin);",
        "i64 rest = unit / chunks;",
    ]
    for axis in reversed(range(last)):
        position += [
            f"const i64 n{axis} = rest % {loops.size(axis)};",
            f"rest /= {loops.size(axis)};",
        ]
    parts = list(nest.expressions())
    checks = any(expr.op in CHECKS for expr in parts)
    cycles = "0" if checks else f"{size_code(product(nest.shape))} * {_cost(parts)} / 16"
    return [
        f"for_units(context, arguments, {units}, {cycles}, "
        "[](Context& context, void* const* arguments, i64 first, i64 end) {",
        *prelude,
        *(["i32 fault = 0;"] if checks else []),
        "for (i64 unit = first; unit < end; ++unit) {",
        *position,
        *unit,
        "}",
        *(["if (fault) context.fault = fault;"] if checks else []),
        "});",
    ]


def _cost(parts: list[Expr]) -> int:
    """Sixteenths of a cycle per element, roughly."""
    return sum(
        24 if p.op in FLOAT_FUNCTIONS else 4 if p.op in ("load", "reduce") else 1 for p in parts
    )


def _rows_are_adjacent(nest: Nest) -> bool:
    """Whether neighbouring rows lie closer in memory than a row's own elements do."""
    if nominal(nest.shape[nest.outer - 1]) < 4:
        return False
    for expr in walk(nest.value):
        if expr.address and is_plain_load(expr):
            across, along = (abs(nominal(expr.address.strides[a])) for a in (nest.outer - 1, -1))
            if across and along:
                return across < along
    return False


def _lanes(statements: Statements, vectorise: bool = True) -> list[str]:
    """The innermost loop: `count` steps from `begin`."""
    return [
        *statements.hoisted,
        *([SIMD] if vectorise else []),
        "for (i64 lane = 0; lane < count; ++lane) {",
        f"const i64 n{statements.axis} = begin + lane;",
        *statements.body,
        "}",
    ]


def _pointwise(loops: Loops) -> list[str]:
    nest = loops.nest
    statements = loops.statements(nest.outer - 1, {})
    statements.store(nest.target, nest.value)
    return _lanes(statements, nest.value.op not in CHECKS)


def _accumulator(name: str, reduction: Expr, lanes: int) -> list[str]:
    identity = literal(identity_of(str(reduction.value), reduction.dtype), reduction.dtype)
    return [f"{reduction.dtype} {name}[{lanes}];", f"fill({name}, {identity});"]


def _accumulate(statements: Statements, name: str, reduction: Expr) -> Statements:
    value = statements.value(reduction.args[0])
    combine = COMBINE[str(reduction.value)]
    statements.body.append(f"{name}[lane] = op_{combine}({name}[lane], {value});")
    return statements


def _across_rows(loops: Loops) -> list[str]:
    """A chunk of rows at a time, one in each lane."""
    nest, axis = loops.nest, loops.nest.outer - 1
    inner = range(nest.outer, len(nest.shape))
    known: dict[Expr, tuple[str, bool]] = {}
    lines = []
    for index, reduction in enumerate(loops.reductions):
        name = f"r{index}"
        lines += _accumulator(name, reduction, COLUMN_CHUNK)
        statements = _accumulate(loops.statements(axis, known), name, reduction)
        lines += loops.around(inner, _fetch_ahead(loops, reduction) + _lanes(statements))
        known[reduction] = f"{name}[lane]", True
    statements = loops.statements(axis, known)
    statements.store(nest.target, nest.value)
    if nest.reduces:
        return lines + loops.around(range(0), _lanes(statements))
    fetches = _fetch_ahead(loops, nest.target, nest.value)
    return lines + loops.around(inner, fetches + _lanes(statements))


def _fetch_ahead(loops: Loops, *roots: Expr) -> list[str]:
    """At each step a chunk is a short run of memory. The processor would not foresee the next."""
    nest, lines = loops.nest, []
    if nominal(product(nest.shape)) < MIN_FETCHED:
        return []
    counters = [f"n{axis}" for axis in range(len(nest.shape))]
    counters[nest.outer - 1], counters[-1] = "begin", f"({counters[-1]} + {FETCH_STEPS})"
    for expr in filter(is_plain_load, walk(*roots)):
        assert expr.buffer and expr.address
        strides = expr.address.strides
        if strides[nest.outer - 1] == 1 and nominal(strides[-1]) > COLUMN_CHUNK:
            start = f"{loops.pointers[expr.buffer]} + {address_code(expr.address, counters)}"
            lines.append(f"fetch({start}, count);")
    return list(dict.fromkeys(lines))


def _kept_in_target(nest: Nest, reduction: Expr) -> Expr | None:
    """A costly function, such as a softmax's exp, that the last reduction computes and the result
    needs again. The row of the target holds it meanwhile."""
    parts = list(walk(nest.value))
    is_last = reduction is [part for part in parts if part.op == "reduce"][-1]
    if nest.reduces or not is_last or any(part.buffer is nest.target.buffer for part in parts):
        return None
    within = set(walk(reduction))
    needed = (arg for part in parts if part not in within for arg in part.args if arg in within)
    costly = (arg for arg in needed if arg.op in FLOAT_FUNCTIONS)
    return next((arg for arg in costly if arg.dtype is nest.target.dtype), None)


def _along_row(loops: Loops) -> list[str]:
    """One row at a time, its elements in the lanes."""
    nest, axis = loops.nest, len(loops.nest.shape) - 1
    leading, length = range(nest.outer, axis), loops.size(axis)
    known: dict[Expr, tuple[str, bool]] = {}
    lines = [f"const i64 n{nest.outer - 1} = begin;"]
    lanes = LONG_ROW_LANES if nominal(nest.shape[axis]) >= LONG_ROW else ROW_LANES
    is_whole = isinstance(nest.shape[axis], int) and nest.shape[axis] % lanes == 0
    count = lanes if is_whole else f"lesser<i64>({lanes}, {length} - begin)"
    fold = (
        "fold"
        if is_whole and nominal(product(nest.shape[nest.outer :])) < LONG_ROW
        else "fold_apart"
    )
    for index, reduction in enumerate(loops.reductions):
        name, dtype = f"r{index}", reduction.dtype
        statements = _accumulate(loops.statements(axis, known), f"{name}_lanes", reduction)
        if kept := _kept_in_target(nest, reduction):
            statements.store(nest.target, kept)
            known[kept] = statements.code(nest.target), True
        hoisted, statements.hoisted = statements.hoisted, []
        blocks = [
            *hoisted,
            f"for (i64 begin = 0; begin < {length}; begin += {lanes}) {{",
            f"const i64 count = {count};",
            *_lanes(statements),
            "}",
        ]
        lines += _accumulator(f"{name}_lanes", reduction, lanes)
        lines += loops.around(leading, blocks)
        combine = f"op_{COMBINE[str(reduction.value)]}<{dtype}>"
        lines.append(f"const {dtype} {name} = {fold}<{dtype}, {combine}>({name}_lanes);")
        known[reduction] = name, False
    statements = loops.statements(None if nest.reduces else axis, known)
    statements.store(nest.target, nest.value)
    if nest.reduces:
        return [*lines, *statements.hoisted, *statements.body]
    whole_row = [f"const i64 begin = 0, count = {length};", *_lanes(statements)]
    return lines + loops.around(leading, whole_row)
