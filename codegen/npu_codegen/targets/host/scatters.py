"""A nest that writes where its indices say. Writes may collide, so those to one element keep their
order, and results are the same on any number of threads.

An axis that the target's address steps along is *free*: no two of its points write one element.
"""

from npu_codegen.ir.loops import Nest
from npu_codegen.ir.sizes import nominal, product
from npu_codegen.passes.loop_order import arrange
from npu_codegen.targets.host.expressions import Pointers, Statements, size_code

# Less doesn't repay every owner's looking at every index.
MIN_SHARED_ROW, ELEMENTS_PER_OWNER = 16, 1 << 14


def render_scatter(nest: Nest, pointers: Pointers, prelude: list[str]) -> list[str]:
    """Threads share the leading free axes. If there are none, each owns some rows of the target."""
    nest = arrange(nest)
    assert nest.target.address
    free = [stride != 0 for stride in nest.target.address.strides]
    sizes, last = list(map(size_code, nest.shape)), len(free) - 1
    leading = [*free[:last], False].index(False)
    statements = Statements(pointers, [f"n{axis}" for axis in range(last + 1)], last, {})
    offset = statements.value(nest.target.args[0])
    has_rows = free[last] and not statements.body and nominal(nest.shape[last]) >= MIN_SHARED_ROW
    owns_rows = has_rows and not leading
    elements = size_code(product(nest.shape))
    owners = f"lesser<i64>(context.threads, 1 + {elements} / {ELEMENTS_PER_OWNER})"
    if owns_rows:
        statements.hoisted.append(f"if (!owns({offset}, first, end, owners)) continue;")
        prelude = [*prelude, f"const i64 owners = {owners};"]
    statements.store(nest.target, nest.value)
    if not free[last]:  # what is added to may change from step to step, so no load is hoisted
        statements.body[:0], statements.hoisted = statements.hoisted, []

    def loop(axis: int) -> str:
        return f"for (i64 n{axis} = 0; n{axis} < {sizes[axis]}; ++n{axis}) {{"

    position = ["i64 rest = unit;"]
    for axis in reversed(range(leading)):
        position += [f"const i64 n{axis} = rest % {sizes[axis]};", f"rest /= {sizes[axis]};"]
    # An owner takes all its units in one pass.
    units = owners if owns_rows else size_code(product(nest.shape[:leading]))
    return [
        f"for_units(context, arguments, {units}, {elements}, "
        "[](Context& context, void* const* arguments, i64 first, i64 end) {",
        *prelude,
        f"for (i64 unit = first; unit < {'first + 1' if owns_rows else 'end'}; ++unit) {{",
        *position,
        *map(loop, range(leading, last)),
        *statements.hoisted,
        *(["#pragma omp simd"] if free[last] else []),
        loop(last),
        *statements.body,
        *["}"] * (last - leading + 2),
        "});",
    ]
