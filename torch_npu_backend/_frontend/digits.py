"""Leaves on the CPU the ops for which float16 has too few digits, wherever that costs little."""

from collections.abc import Container

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from npu_codegen.ir.ops import COMPARISONS
from torch_npu_backend._frontend.nodes import has_floats, is_view, short_name, tensors_of
from torch_npu_backend._frontend.placement import ON_DEVICE, Placement

CAST = torch.ops.aten._to_copy.default
ROUNDINGS = frozenset({"floor", "ceil", "round", "trunc", "frac"})
LONGEST_SAMPLED = 128  # up to here float16 has steps of 1/16
WIDE = (torch.float32, torch.bfloat16)  # float16 can't hold every value of these


def keep_digits(placement: Placement, late: Container[fx.Node], may_fall_back: bool) -> None:
    """Moves ops that rounding would change to the CPU. That helps most before any heavy op, where
    their operands are still exact. The `late` ops are those after a heavy op."""
    rounded: set[fx.Node] = set()  # what is computed from such a result before any heavy op
    for node, place in placement.places.items():
        is_early, reason = node not in late, None
        if is_early and not rounded.isdisjoint(node.all_input_nodes):
            reason = "it follows a rounding that runs on the CPU"
        elif _rounds_on_purpose(node):
            reason = "the NPU would not round as this type does"
        elif is_early and may_fall_back and is_step(node) and _is_moved_by_rounding(node):
            reason = "rounding its input to float16 could change its result"
        if reason and is_early:
            rounded.add(node)
        elif is_early and short_name(node) in ("sin", "cos"):
            reason = "float16 can't resolve large angles"
        elif is_early and may_fall_back and node in placement.rewritten and _counts(node):
            reason = reason or "here it splits no region, and the CPU has all of its digits"
        elif short_name(node) == "grid_sampler_2d" and not _is_small(node.all_input_nodes[0]):
            reason = reason or f"float16 can't place a point among over {LONGEST_SAMPLED} pixels"
        if reason and place in ON_DEVICE:
            placement.move_to_cpu(node, reason)


def is_step(node: fx.Node) -> bool:
    """Whether the least change of a float operand can change the result by much."""
    if not any(map(has_floats, node.all_input_nodes)):
        return False
    if node.target is CAST:
        return not has_floats(node)
    return short_name(node) in COMPARISONS | ROUNDINGS | {"sign", "sgn"}


def _counts(node: fx.Node) -> bool:
    return short_name(node) in ("cumsum", "sort", "topk", "argmax", "argmin", "max", "min", "histc")


def _is_small(image: fx.Node) -> bool:
    return all(statically_known_true(n <= LONGEST_SAMPLED) for n in tensors_of(image)[0].shape[2:])


def _is_moved_by_rounding(step: fx.Node) -> bool:
    """Not if the operands are float16, or only a sign is tested: rounding keeps that, and the
    device declines an input that it would turn to zero."""
    is_bool = tensors_of(step)[0].dtype is torch.bool
    tests_sign = short_name(step) in ("sign", "sgn") or (is_bool and step.args[1:] in ((), (0,)))
    return not tests_sign and any(dtype in WIDE for dtype in _operand_types(step))


def _rounds_on_purpose(node: fx.Node) -> bool:
    """A cast to a narrower float that is cast back, or a comparison of bfloat16 values."""
    if short_name(node) in COMPARISONS:
        return torch.bfloat16 in _operand_types(node) and _is_moved_by_rounding(node)
    if node.target is not CAST or not has_floats(node):
        return False
    narrow = tensors_of(node)[0].dtype
    if narrow.itemsize != 2 or _operand_types(node) in ([narrow], [torch.float16]):
        return False
    readers = list(node.users)
    for reader in readers:  # it grows as it is walked
        readers += reader.users if is_view(reader) else []
    source = node.all_input_nodes[0]
    return has_floats(source) and any(
        (reader.target is CAST and has_floats(reader)) or source in reader.all_input_nodes
        for reader in readers
    )


def _operand_types(node: fx.Node) -> list[torch.dtype]:
    return [tensor.dtype for source in node.all_input_nodes for tensor in tensors_of(source)]
