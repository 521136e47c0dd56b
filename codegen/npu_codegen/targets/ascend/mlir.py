"""A nest as one function of named ops on whole tensors, which Huawei's compiler tiles.

Each value is a tensor over only the axes that it varies along, and is broadcast where it is used.
"""

import hashlib
from dataclasses import dataclass, field

from npu_codegen.errors import Unsupported
from npu_codegen.formats.mlir import Axes, Value, Writer
from npu_codegen.ir.dtypes import FLOATS, DType, Number
from npu_codegen.ir.loops import Expr, Nest
from npu_codegen.ir.ops import COMPARISONS, identity_of

# A boolean is a byte in memory, and 0.0 or 1.0 in a kernel. The hardware's own are packed bits,
# which only go from a comparison to the selection that follows it.
STORED = {dtype: str(dtype) for dtype in (DType.f32, DType.f16, DType.bf16, DType.i32, DType.i64)}
COMPUTED = STORED | {DType.bool: "f32"}
STORED[DType.bool] = "i8"


def _named(dialect: str, arity: str, function: str) -> str:
    return f"{dialect}.elemwise_{arity} {{fun = #{dialect}.{arity}_fn<{function}>}}"


ON_INTEGERS = {
    **{op: _named("linalg", "binary", op) for op in ("add", "sub", "mul")},
    "maximum": _named("linalg", "binary", "max_signed"),
    "minimum": _named("linalg", "binary", "min_signed"),
}
ON_FLOATS = ON_INTEGERS | {
    **{op: _named("linalg", "unary", op) for op in ("abs", "exp", "log", "floor")},
    **{op: _named("hfusion", "unary", op) for op in ("sqrt", "erf", "tanh", "sin", "cos")},
    "div": _named("linalg", "binary", "div"),
    "maximum": _named("hfusion", "binary", "maxf"),
    "minimum": _named("hfusion", "binary", "minf"),
    "and": _named("linalg", "binary", "mul"),
    "or": _named("hfusion", "binary", "maxf"),
}
REDUCTIONS = {"sum": "arith.addf", "maximum": "arith.maximumf", "minimum": "arith.minimumf"}


@dataclass(frozen=True)
class Source:
    """The function takes a pointer for each of `loads`, and then one for its result."""

    name: str
    text: str
    loads: tuple[Expr, ...] = field(compare=False)


def varying_axes(nest: Nest) -> dict[Expr, Axes]:
    found: dict[Expr, Axes] = {}
    for expr in nest.expressions():
        axes = {axis for arg in expr.args for axis in found[arg]}
        if expr.address:
            axes |= {axis for axis, stride in enumerate(expr.address.strides) if stride}
        found[expr] = tuple(a for a in sorted(axes) if expr.op != "reduce" or a < nest.outer)
    return found


def render_nest(nest: Nest) -> Source:
    """Each load, and the target, must be dense in the order of the nest's axes."""
    body = _Body(nest)
    result = body.value(nest.value, body.axes[nest.target])
    if nest.value.dtype is DType.bool:
        result = body.cast(body.cast(result, "f16"), "i8")
    parameters = ", ".join(f"{x.name}: {body.type(x)}" for _, x in body.parameters.values())
    attributes = "hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>"
    lines = [*body.lines, f"return {result.name} : {body.type(result)}"]
    rest = f"({parameters}) -> {body.type(result)} attributes {{{attributes}}} {{\n"
    rest += "".join(f"  {line}\n" for line in lines) + "}\n"
    name = f"fused_{hashlib.sha256(rest.encode()).hexdigest()[:12]}"
    loads = tuple(load for load, _ in body.parameters.values())
    return Source(name, f"func.func @{name}{rest}", loads)


class _Body(Writer):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest.shape)
        self.nest, self.axes = nest, varying_axes(nest)
        self.parameters: dict[object, tuple[Expr, Value]] = {}
        self.values: dict[tuple[Expr, Axes], Value] = {}

    def value(self, expr: Expr, axes: Axes) -> Value:
        if expr.dtype not in COMPUTED:
            raise Unsupported(f"kernels have no {expr.dtype}")
        if (expr, axes) not in self.values:
            if expr.op == "const":
                assert isinstance(expr.value, Number)
                made = self.fill(expr.value, COMPUTED[expr.dtype], axes)
            elif axes != self.axes[expr]:
                made = self.broadcast(self.value(expr, self.axes[expr]), axes)
            else:
                made = self.compute(expr, axes)
            self.values[expr, axes] = made
        return self.values[expr, axes]

    def compute(self, expr: Expr, axes: Axes) -> Value:
        op, element = expr.op, COMPUTED[expr.dtype]
        if op == "load":
            return self.load(expr, axes)
        if op == "reduce":
            return self.reduction(expr, axes)
        if op == "where":
            condition, *choices = expr.args
            return self.select(self.test(condition, axes), *(self.value(x, axes) for x in choices))
        if op in COMPARISONS:
            truth = (self.fill(number, element, axes) for number in (1, 0))
            return self.select(self.test(expr, axes), *truth)
        operands = [self.value(arg, axes) for arg in expr.args]
        if op == "cast":
            return self.cast(operands[0], element)
        known = ON_FLOATS if element == "f32" else ON_INTEGERS
        if op not in known:
            raise Unsupported(f"kernels have no {op} of {expr.dtype}")
        return self.emit(known[op], operands, element, axes)

    def load(self, expr: Expr, axes: Axes) -> Value:
        fresh = Value(f"%in{len(self.parameters)}", STORED[expr.dtype], axes)
        _, given = self.parameters.setdefault((expr.buffer, expr.address), (expr, fresh))
        return self.cast(self.cast(given, "f16"), "f32") if expr.dtype is DType.bool else given

    def reduction(self, expr: Expr, axes: Axes) -> Value:
        kind, shape = str(expr.value), self.nest.shape
        if expr.dtype not in FLOATS:
            raise Unsupported(f"kernels have no {kind} of {expr.dtype}")
        inner = [a for a in range(self.nest.outer, len(shape)) if shape[a] != 1]
        source = self.value(expr.args[0], (*axes, *inner))
        if not inner:
            return source
        start = self.fill(identity_of(kind, expr.dtype), source.element, axes)
        return self.reduce(REDUCTIONS[kind], source, start)

    def test(self, condition: Expr, axes: Axes) -> Value:
        if condition.op in COMPARISONS:
            op, operands = condition.op, [self.value(arg, axes) for arg in condition.args]
        else:
            op, operands = "ne", [self.value(condition, axes), self.fill(0, "f32", axes)]
        compare = f"hfusion.compare {{compare_fn = #hfusion.compare_fn<v{op}>}}"
        return self.emit(compare, operands, "i1", axes)

    def select(self, test: Value, *choices: Value) -> Value:
        return self.emit("hfusion.select", [test, *choices], choices[0].element, test.axes)

    def cast(self, x: Value, element: str) -> Value:
        if x.element == element:
            return x
        if "bf16" in (x.element, element) and "f32" not in (x.element, element):
            x = self.cast(x, "f32")  # its only conversion
        mode = "trunc" if element.startswith("i") and not x.element.startswith("i") else "rint"
        cast = f"hfusion.cast {{round_mode = #hfusion.round_mode<{mode}>}}"
        return self.emit(cast, [x], element, x.axes)
