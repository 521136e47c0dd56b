"""The state of lowering: each node's value as an expression, stored only when it has to be."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from npu_codegen.ir.graph import Node, Origin, TensorType
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.loops import Affine, Buffer, Expr, Nest, is_plain_load, load, walk
from npu_codegen.ir.ops import Blob
from npu_codegen.ir.sizes import Shape, dense_strides, product, stride_order


@dataclass
class Values:
    kernels: list[Kernel] = field(default_factory=list)
    expressions: dict[Node, Expr] = field(default_factory=dict)
    # The users' ops that went into each expression and have no kernel yet.
    origins: dict[Node, list[Origin]] = field(default_factory=dict)
    constants: dict[Blob, Buffer] = field(default_factory=dict)
    outputs: dict[Node, list[View]] = field(default_factory=dict)

    def __getitem__(self, node: Node) -> Expr:
        return self.expressions[node]

    def define(self, node: Node, expr: Expr) -> None:
        """Give `node` a value that its readers compute."""
        self.expressions[node] = expr
        self.origins[node] = [] if is_plain_load(expr) else self.origins_of(node)

    def origins_of(self, node: Node) -> list[Origin]:
        inherited = [origin for source in node.inputs for origin in self.origins.get(source, [])]
        return list(dict.fromkeys(inherited + ([node.origin] if node.origin else [])))

    def emit(self, kernel: Kernel, node: Node, stored: View | None = None) -> None:
        """Add the kernel that computes `node`, leaving it in `stored`."""
        kernel.origins = self.origins.get(node) or self.origins_of(node)
        self.kernels.append(kernel)
        if stored:
            self.define(node, load(stored.buffer, stored.address))

    def copy(self, node: Node, target: View) -> Kernel:
        return Kernel("loops", [Nest(node.shape, load(target.buffer, target.address), self[node])])

    def write(self, node: Node, target: View) -> None:
        if 0 not in node.shape:
            self.emit(self.copy(node, target), node)

    def is_in(self, node: Node, target: View) -> bool:
        expr = self[node]
        is_there = expr.buffer is target.buffer and expr.address == target.address
        return is_there and is_plain_load(expr)

    def overwrite(self, writes: list[tuple[Node, View]]) -> None:
        """Write several values as if at once: each is complete before any target that it reads
        changes."""
        targets = {target.buffer for _, target in writes}
        staged = []
        for node, _ in writes:
            expr = self[node]
            if any(part.buffer in targets for part in walk(expr)):
                view = temporary(node.type)
                self.write(node, view)
                expr = load(view.buffer, view.address)
            staged.append(expr)
        for (node, target), expr in zip(writes, staged, strict=True):
            if 0 not in node.shape:
                nest = Nest(node.shape, load(target.buffer, target.address), expr)
                self.emit(Kernel("loops", [nest]), node)

    def view(self, node: Node, order: Sequence[int] | None = None) -> View:
        """`node` in memory, storing it first if need be. With `order`, it is dense in that."""
        expr = self[node]
        if is_plain_load(expr) and expr.buffer and expr.address:
            dense = Affine.of(node.shape, dense_strides(node.shape, order)).strides
            if order is None or expr.address.strides == dense:
                return View(expr.buffer, node.shape, expr.address)
        target = temporary(node.type, memory_order(expr, node.shape) if order is None else order)
        self.emit(self.copy(node, target), node, target)
        return target


def temporary(type: TensorType, order: Sequence[int] | None = None) -> View:
    address = Affine.of(type.shape, dense_strides(type.shape, order))
    return View(Buffer(type.dtype, product(type.shape)), type.shape, address)


def memory_order(expr: Expr, shape: Shape) -> list[int] | None:
    """The layout of the first operand that is not broadcast: keeping it avoids a transpose."""
    for part in walk(expr):
        if part.address and is_plain_load(part):
            strides = part.address.strides
            if all(stride != 0 or size == 1 for size, stride in zip(shape, strides, strict=True)):
                return stride_order(strides)
    return None
