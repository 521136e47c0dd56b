"""Corrections to the Python versions of ops that PyTorch swaps in while it traces.

Those apply before any backend sees a graph, and a few disagree with eager's kernels. Only tracing
consults them, so replacing them for the length of ours changes nothing for eager code.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_symbols

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.torch_private import DispatchKey, OpOverload
from torch_npu_backend._frontend.quantized.subclasses import torchao_tracing

aten = torch.ops.aten
KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
RESIZES = (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
)

Kernel = Callable[..., Any]


@contextlib.contextmanager
def corrected_tracing() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in RESIZES:
            packet = getattr(aten, name)
            resize = _resize(packet.default, packet.vec.py_kernels[DispatchKey.Autograd])
            stack.enter_context(_traced_as(packet.vec, resize))
            stack.enter_context(_traced_as(packet.default, None))
        # Python's versions of these take integers, and limits that overflow the dtype.
        for op in (aten.hardshrink.default, aten.softshrink.default):
            stack.enter_context(_traced_as(op, None))
        stack.enter_context(torchao_tracing())
        yield


@contextlib.contextmanager
def _traced_as(op: OpOverload, kernel: Kernel | None) -> Iterator[None]:
    """With None, the op reaches the graph whole."""
    original = {key: op.py_kernels.pop(key) for key in KEYS if key in op.py_kernels}
    op.py_kernels.update(dict.fromkeys(original, kernel) if kernel else {})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.update(original)
        op._dispatch_cache.clear()


def _resize(whole: OpOverload, decomposed: Kernel) -> Kernel:
    """Eager ignores a fractional scale on an axis that it leaves the same size or doubles, in some
    of its kernels and not in others. So such scales are left to eager's own kernel, and so are
    integers, which it rounds in its own way or refuses."""

    def resize(x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> torch.Tensor:
        *align_corners, scales = rest
        output = torch_private.upsample_output_size(x.size(), size, scales)
        if not x.is_floating_point() or any(scale % 1 for scale in scales or ()):
            return whole(x, output, *align_corners, *(scales or ()))
        return _blend(x, output, *align_corners) if align_corners else decomposed(x, size, *rest)

    return resize


def _blend(x: torch.Tensor, sizes: Sequence[int], align_corners: bool) -> torch.Tensor:
    """Linear resizing. PyTorch's form subtracts neighbours, and so makes NaN of an infinity."""
    wide = torch.promote_types(x.dtype, torch.float32)
    pairs, shares = [], []
    for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True)):
        places = torch.arange(new, device=x.device).to(wide)
        if align_corners:
            places = places * ((old - 1.0) / (new - 1.0) if new > 1 else 0)
        else:
            places = ((places + 0.5) * (old / new) - 0.5).clamp(min=0)
        places = places.view(new, *[1] * (len(sizes) - 1 - axis))
        before = places.long().clamp(max=old - 1)  # float32 may round a far place up to `old`
        # Eager reads no neighbour along an axis that keeps its size. A tensor needs no guard.
        step = (
            torch.full_like(before, new - old).ne(0) if has_free_symbols(new - old) else new != old
        )
        pairs.append((before, (before + step).clamp(max=old - 1)))
        shares.append((places - before).clamp(0, 1))
    corners = [
        aten._unsafe_index(x, [None, None, *index]).to(wide) for index in itertools.product(*pairs)
    ]
    for share in reversed(shares):
        rest = 1 - share
        corners = [a * rest + b * share for a, b in zip(corners[::2], corners[1::2], strict=True)]
    return corners[0].to(x.dtype).contiguous(memory_format=torch_private.suggest_memory_format(x))


def equate_attention_sizes(module: fx.GraphModule) -> None:
    """Dynamo gives keys and values their own symbols, as in a cache that grows, and tracing never
    compares them. Comparing them here adds a guard, and makes one symbol of the two."""
    attention = torch.nn.functional.scaled_dot_product_attention
    for node in module.graph.find_nodes(op="call_function", target=attention):
        given: Any = dict(zip(("query", "key", "value"), node.args, strict=False)) | node.kwargs
        query, key, value = (
            given[name].meta.get("example_value") for name in ("query", "key", "value")
        )
        if all(x is not None and x.dim() == 4 and not x.is_nested for x in (query, key, value)):
            pairs = [
                *zip(key.shape[:3], value.shape[:3], strict=True),
                (query.size(0), key.size(0)),
            ]
            for first, second in pairs:
                guard_or_false(first == second)


def _max_pool1d(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch's fixes the sizes of its input, so Dynamo would trace each length anew."""
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    if needs_gradient or not x._has_symbolic_sizes_strides:
        return aten.max_pool1d.default._op_dk(KEYS[1], x, *args, **kwargs)
    return aten.max_pool1d_with_indices.default(x, *args, **kwargs)[0].contiguous()


# This one stays, since Dynamo traces before it calls a backend.
aten.max_pool1d.default.py_kernels.setdefault(KEYS[1], _max_pool1d)
aten.max_pool1d.default._dispatch_cache.clear()
