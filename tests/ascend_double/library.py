"""The double's `aclnn` library: descriptions of tensors, and the two steps of each op."""

import ctypes
import math
import struct
from dataclasses import dataclass

import torch

from ascend_double import operators
from ascend_double.interpreter import POISON
from ascend_double.machine import Span, read_words, store
from ascend_double.operators import OPERATORS, require

DTYPES = {0: torch.float32, 1: torch.float16, 2: torch.int8, 3: torch.int32, 4: torch.uint8}
DTYPES |= {6: torch.int16, 9: torch.int64, 12: torch.bool, 27: torch.bfloat16, 29: torch.int4}
ND, SPATIAL_FORMATS = 2, {3: 47, 4: 0, 5: 30}


@dataclass(frozen=True)
class Tensor:
    span: Span
    dtype: torch.dtype
    format: int
    shape: list
    strides: list


class Library:
    """A part of `Runtime`, whose handles and machine it uses."""

    def aclCreateTensor(self, shape, rank, dtype, strides, offset, format, storage, axes, data):
        shape, strides = read_words(shape, rank), read_words(strides, rank)
        bits = 4 if DTYPES[dtype] is torch.int4 else 8 * DTYPES[dtype].itemsize
        require(rank <= 8 and min(*strides, offset) >= 0 and data % 512 == 0, "a bad tensor")
        end = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        stored = math.prod(read_words(storage, axes))
        require(end <= stored, "the view leaves its storage")
        self.machine.bytes_of(Span(data, data + stored * bits // 8))
        require(offset * bits % 8 == end * bits % 8 == 0, "the view splits a byte")
        span = Span(data + offset * bits // 8, data + end * bits // 8)
        return self._new("tensor", Tensor(span, DTYPES[dtype], format, shape, strides))

    def aclCreateTensorList(self, tensors, count):
        require(count == 1, "a list holds one tensor for the whole batch")
        self._get("tensor", handle := read_words(tensors, 1)[0])
        return self._new("list", handle)

    def aclCreateIntArray(self, values, count):
        return self._new("array", read_words(values, count))

    def aclCreateScalar(self, value, dtype):
        type = {torch.float32: ctypes.c_float, torch.int64: ctypes.c_int64}[DTYPES[dtype]]
        return self._new("scalar", type.from_address(value).value)

    def aclDestroyTensor(self, handle):
        self._get("tensor", handle, destroy=True)

    def aclDestroyTensorList(self, handle):
        self.aclDestroyTensor(self._get("list", handle, destroy=True))

    def aclDestroyIntArray(self, handle):
        self._get("array", handle, destroy=True)

    def aclDestroyScalar(self, handle):
        self._get("scalar", handle, destroy=True)

    def aclDestroyAclOpExecutor(self, handle):
        self._get("executor", handle, destroy=True)

    def _plan(self, name, words):
        *words, size_out, executor_out = words
        tensors = [x for x in self._decoded(name, words) if isinstance(x, Tensor)]
        for tensor in tensors:
            wanted = SPATIAL_FORMATS[len(tensor.shape)] if name in operators.SPATIAL else ND
            require(tensor.format == wanted, f"the format is {tensor.format}, not {wanted}")
        # Any size would do. This one varies, and is 0 for some ops.
        size = 32 * math.isqrt(math.prod(tensors[0].shape)) * (len(tensors) > 2)
        store(size_out, size)
        self._new("executor", (name, words, size), executor_out)

    def _decoded(self, name, words):
        kinds = {operators.In: "tensor", operators.Out: "tensor"}
        kinds |= {operators.Ints: "array", operators.Scalar: "scalar"}
        plain = {str: lambda word: ctypes.string_at(word).decode(), operators.DataType: DTYPES.get}
        plain[operators.Int32] = lambda word: ctypes.c_int32(word).value
        plain[float] = lambda word: struct.unpack("d", struct.pack("q", word))[0]
        plain[operators.InList] = lambda word: self._get("tensor", self._get("list", word))
        return [
            (self._get(kinds[type], word) if word else None)
            if type in kinds
            else plain.get(type, type)(word)
            for type, word in zip(operators.parameters_of(name), words, strict=True)
        ]

    def _launch(self, name, workspace, size, executor, stream):
        planned, words, needed = self._get("executor", executor, destroy=True)
        require(planned == name and size >= needed, "the executor or the workspace doesn't fit")
        arguments = self._decoded(name, words)  # its descriptions must have lasted until now
        typed = list(zip(operators.parameters_of(name), arguments, strict=True))
        reads = [x for type, x in typed if type in (operators.In, operators.InList) and x]
        writes = [x for type, x in typed if type is operators.Out and x]
        scratch = [Span(workspace, workspace + size)] if size else []

        def work():
            for span in scratch:
                self.machine.bytes_of(span)[:] = POISON
            results = OPERATORS[name](*map(self._array, arguments))
            results = results if isinstance(results, tuple) else (results,)
            for target, result in zip(map(self._array, writes), results, strict=True):
                same = (target.dtype, target.shape) == (result.dtype, result.shape)
                require(same, f"{name} gives {result.dtype}{result.shape}, not {target.shape}")
                target.copy_(result)
            return list(map(self._array, reads)), results[-1:]

        self._enqueue(stream, work, [x.span for x in reads], [x.span for x in writes] + scratch)

    def _array(self, x):
        if not isinstance(x, Tensor):
            return x
        flat = torch.from_numpy(self.machine.bytes_of(x.span))
        if x.dtype is torch.int4:  # signed, with the first of each pair in the low bits
            require(all(step == 1 or step % 2 == 0 for step in x.strides), "an odd inner axis")
            flat = torch.stack([flat << 4, flat], 1).flatten().view(torch.int8) >> 4
            return flat.as_strided(x.shape, x.strides)
        return flat.view(x.dtype).as_strided(x.shape, x.strides)
