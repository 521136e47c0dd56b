"""Layers whose weights alone are integers, in ONNX. The NPU expands them a tile at a time.

A linear layer is `MatMulNBits`, the one form in which the provider takes integer weights beside
float16 activations. An embedding gathers bytes of the same layout, so a tied one has equal bytes.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from npu_codegen.formats.onnx import element_type
from npu_codegen.ir.graph import Node
from npu_codegen.ir.integer_weights import IntegerWeight, two_to_a_byte
from npu_codegen.targets.hexagon.builder import Builder, Value, constant, integers

WORD_BITS = 32  # each group must fill whole words
LEAST_OUTPUTS = 2  # a layer of one output gives zeros
# Of one op. The vendor's compiler cuts a much wider layer into slivers, which cost twice as much.
MOST_OUTPUTS = 4096


def emit(
    onnx: Builder, node: Node, weight: IntegerWeight, read: Callable[[Node], Value], signed: bool
) -> Value:
    """An embedding's bytes are `signed` beside layers of integer inputs, whose weights are too."""
    if node.op == "matmul":
        return _linear(onnx, read(node.inputs[0]), weight)
    index = read(node.inputs[1]).reshape((node.inputs[1].numel,))
    return _embedding(onnx, index, weight, signed and weight.bits == 8).reshape(node.shape)


def _linear(onnx: Builder, x: Value, weight: IntegerWeight) -> Value:
    rows, (outputs, groups), group = x.shape[0], weight.scale.shape, _padded_group(weight)
    if group != weight.group:
        pads = integers([0, 0, 0, 0, 0, group - weight.group])
        grouped = onnx.apart(x).reshape((rows, groups, weight.group))
        x = onnx.add("Pad", [grouped, pads], (rows, groups, group))
    columns = max(outputs, LEAST_OUTPUTS)
    starts = range(0, columns - LEAST_OUTPUTS + 1, MOST_OUTPUTS)
    spans = [slice(*ends) for ends in itertools.pairwise([*starts, columns])]

    def repeated(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, (columns, *array.shape[1:]))

    per_group = [weight.scale.astype(np.float16)]
    if weight.zeros is not None:
        per_group.append(_unsigned(weight.zeros.astype(np.int8), weight.bits, 8))
    x, parts = x.reshape((1, rows, groups * group)), []
    for span, stored in zip(spans, onnx.exact_parts(repeated(_bytes(weight)), spans), strict=True):
        operands = [x, stored, *(onnx.exact(repeated(a)[span].reshape(-1)) for a in per_group)]
        shape = (1, rows, stored.shape[0])
        sizes = {"K": groups * group, "N": shape[2], "bits": weight.bits, "block_size": group}
        parts.append(onnx.add("MatMulNBits", operands, shape, domain="com.microsoft", **sizes))
    y = onnx.add("Concat", parts, (1, rows, columns), axis=2) if parts[1:] else parts[0]
    return _first(onnx, y, outputs).reshape((rows, outputs))


def _embedding(onnx: Builder, index: Value, weight: IntegerWeight, signed: bool) -> Value:
    (count,), groups = index.shape, weight.scale.shape[1]

    def gathered(table: Value) -> Value:
        return onnx.add("Gather", [table, index], (count, table.shape[1]), axis=0)

    def for_each_group(values: np.ndarray) -> Value:
        return gathered(constant(values, np.float16)).reshape((count, groups, 1))

    # Bytes are gathered only as quantized values. Eight bits come out as fractions of 128, which
    # keeps their scales among float16's normal numbers.
    step, middle = (2.0**-7, 128) if weight.bits == 8 else (1.0, 0)
    grid = [onnx.exact(np.array(step, np.float32)), onnx.exact(np.array(middle, np.uint8))]
    stored = _bytes(weight).reshape(weight.shape[0], -1)
    table = onnx.exact(stored ^ np.uint8(middle) if signed else stored)
    rows = gathered(onnx.add("DequantizeLinear", [table, *grid], table.shape))
    rows = onnx.add("QuantizeLinear", [rows, *grid], rows.shape)
    half = element_type(np.float16)
    rows = onnx.add("DequantizeLinear", [rows, *grid], rows.shape, output_dtype=half)
    rows = _with_top_bit_flipped(onnx, rows) if signed else rows
    rows = rows if weight.bits == 8 else _signed_nibbles(onnx, rows)
    rows = _first(onnx, rows.reshape((count, groups, _padded_group(weight))), weight.group)
    if weight.zeros is not None:
        rows = onnx.add("Sub", [rows, for_each_group(weight.zeros * step)], rows.shape)
    return onnx.add("Mul", [rows, for_each_group(weight.scale / step)], rows.shape)


def _apply(onnx: Builder, op: str, x: Value, number: float) -> Value:
    return onnx.add(op, [x, constant([number], np.float16)], x.shape)


def _with_top_bit_flipped(onnx: Builder, fractions: Value) -> Value:
    """The NPU gathers signed bytes wrongly, so they were read as unsigned ones. This moves those
    below zero up by one, and the others down by one."""
    floor = onnx.add("Floor", [_apply(onnx, "Add", fractions, 2.0**-8)], fractions.shape)
    shift = _apply(onnx, "Add", _apply(onnx, "Mul", floor, 2), 1)
    return onnx.add("Sub", [fractions, shift], fractions.shape)


def _signed_nibbles(onnx: Builder, pairs: Value) -> Value:
    """Both halves of each byte, which float16 holds exactly."""
    apply = functools.partial(_apply, onnx)
    high = onnx.add("Floor", [apply("Mul", apply("Add", pairs, 0.5), 1 / 16)], pairs.shape)
    low = onnx.add("Sub", [pairs, apply("Mul", high, 16)], pairs.shape)
    halves = [apply("Sub", x, 8).reshape((*pairs.shape, 1)) for x in (low, high)]
    return onnx.add("Concat", halves, (*pairs.shape, 2), axis=2)


def _first(onnx: Builder, x: Value, count: int) -> Value:
    """The start of the last axis of three."""
    if x.shape[2] == count:
        return x
    bounds = (integers([n]) for n in (0, count, 2))
    return onnx.add("Slice", [x, *bounds], (*x.shape[:2], count))


def _padded_group(weight: IntegerWeight) -> int:
    return weight.group + -weight.group % (WORD_BITS // weight.bits)


def _bytes(weight: IntegerWeight) -> np.ndarray:
    """[outputs, groups, the bytes of a group]"""
    blocks = [_unsigned(block.integers(), weight.bits, WORD_BITS) for block in weight.blocks()]
    return np.concatenate(blocks)


def _unsigned(signed: np.ndarray, bits: int, unit_bits: int) -> np.ndarray:
    """Integers as `MatMulNBits` holds them, with the last axis padded to whole units."""
    if missing := -signed.shape[-1] % (unit_bits // bits):
        signed = np.pad(signed, [*[(0, 0)] * (signed.ndim - 1), (0, missing)])
    unsigned = signed.view(np.uint8) + np.uint8(2 ** (bits - 1))
    return two_to_a_byte(unsigned) if bits == 4 else unsigned
