"""The values that an ATen graph's nodes take in one call, for trying a program before that call."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._base.torch_private import OpOverload
from torch_npu_backend._base.values import copy_of_constant
from torch_npu_backend._frontend import nodes
from torch_npu_backend._frontend.expressions import layout_at
from torch_npu_backend._frontend.nodes import ROLE, value_of
from torch_npu_backend._frontend.quantized.schemes import weight_expansions
from torch_npu_backend._frontend.symbols import Symbols, evaluate, symbols_of
from torch_npu_backend._run.noise import is_told_by_range


class Samples:
    """PyTorch computes a value when it is first asked for, so a warm start computes none."""

    def __init__(
        self,
        module: fx.GraphModule,
        arguments: Mapping[int, Any],
        sizes: Symbols,
    ) -> None:
        """`arguments` are by position, and one that is missing is unknown. Those of a call that
        had other `sizes` are resized."""
        inputs = module.graph.find_nodes(op="placeholder")
        self._arguments = {node: arguments.get(at) for at, node in enumerate(inputs)}
        self._values: dict[fx.Node, Any] = {}
        # Made just before each use and dropped after it, or a whole model would be held in floats.
        self._fleeting = set(weight_expansions(module.graph))
        self.sizes = sizes
        self._lock = threading.Lock()

    @staticmethod
    def known(values: Mapping[fx.Node, Any], sizes: Symbols) -> "Samples":
        """Those that a call has given to a region."""
        samples = Samples(fx.GraphModule({}, fx.Graph()), {}, sizes)
        samples._values.update(values)
        return samples

    def value(self, node: fx.Node) -> Any:
        """None if it can't be had without an effect on the user's program, or eager raises."""
        with self._lock:
            pending = [node]
            while pending:
                last = pending[-1]
                if last in self._values:
                    pending.pop()
                elif missing := [x for x in last.all_input_nodes if x not in self._values]:
                    pending += sorted(missing, key=lambda x: x not in self._fleeting)
                else:
                    self._values[last] = self._compute(last)
                    for source in self._fleeting.intersection(last.all_input_nodes):
                        del self._values[source]
            return self._values[node]

    def is_table(self, node: fx.Node) -> bool:
        """Whether it is computed from weights, state, sizes and positions, and no other data."""
        seen, pending = {node}, list(node.all_input_nodes)
        while pending:
            if (last := pending.pop()) not in seen:
                seen.add(last)
                pending += last.all_input_nodes
        given = (
            self._arguments.get(x) for x in seen if x.op == "placeholder" and ROLE not in x.meta
        )
        return node.op != "placeholder" and all(
            is_told_by_range(x) for x in given if isinstance(x, torch.Tensor)
        )

    def _compute(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return _resized(self._arguments[node], value_of(node), self.sizes)
        if node.op == "get_attr":
            return nodes.attribute_of(node)
        if not _is_pure(node) or any(self._values[x] is None for x in node.all_input_nodes):
            return None
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        try:
            return as_traced(node, node.target(*args, **kwargs), self.sizes)
        except Exception:  # the call itself will meet the same error, and raise it
            return None


def as_traced(node: fx.Node, result: Any, sizes: Symbols) -> Any:
    """Eager may lay out an image otherwise than tracing foresaw, as it does in a batch of one.
    Kernels such as group_norm's rely on the traced layout, even for the axes of one element."""
    is_image = isinstance(result, torch.Tensor) and result.dim() in (4, 5)
    if not is_image or nodes.why_not_plain(result) or not symbols_of(node) <= sizes.keys():
        return result
    layout = layout_at(value_of(node), sizes)
    if result.stride() == layout.strides or result.shape != layout.shape:
        return result
    axes = zip(layout.shape, layout.strides, result.stride(), strict=True)
    if all(size == 1 or traced == real for size, traced, real in axes):
        return result.as_strided(layout.shape, layout.strides)
    return result if nodes.is_view(node) or nodes.mutates(node) else layout.conform(result)


def _resized(given: Any, traced: Any, sizes: Symbols) -> Any:
    if isinstance(traced, torch.SymInt) and traced.node.expr.free_symbols <= sizes.keys():
        return int(evaluate(traced.node.expr, sizes))
    if not isinstance(given, torch.Tensor) or nodes.why_not_plain(given):
        return given
    try:
        layout = layout_at(traced, sizes)
    except KeyError:  # a size depends on the data
        return given
    if given.shape != layout.shape and not given.numel():
        return None
    for axis, size in enumerate(layout.shape):
        given = given if size == given.shape[axis] else _stretched(given.detach(), axis, size)
    return layout.conform(given)


def _stretched(x: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Positions count on, since writes to repeated ones have no one answer. All else repeats."""
    steps, count = torch.arange(size, device="cpu"), x.shape[axis]
    repeated = x.index_select(axis, steps % count)
    if x.dtype in (torch.int32, torch.int64) and count > 1 and (x.diff(dim=axis) == 1).all():
        repeated.movedim(axis, -1).add_(steps - steps % count)
    return repeated


def _is_pure(node: fx.Node) -> bool:
    """An op from elsewhere may have effects that its schema doesn't show."""
    target = node.target
    if isinstance(target, OpOverload):
        known = target.namespace in ("aten", "prims", QUANTIZE.namespace)
        return known and not nodes.is_random(node) and not nodes.mutates(node)
    is_python = getattr(target, "__module__", None) in ("_operator", "math")
    return is_python or target in (copy_of_constant, torch.sym_float, torch.sym_int)
