"""The library functions that Huawei's final IR calls, by their names, in NumPy.

A call has its sources, then its destination, then perhaps scratch memory, which is poisoned.
"""

import re

import numpy as np


class Violation(Exception):
    """Something that real hardware, or the real runtime, would not put up with."""


TYPES = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16, "i1": np.bool_}
TYPES |= {f"i{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)}

UNARY = {"exp": np.exp, "ln": np.log, "sqrt": np.sqrt, "abs": np.abs, "not": np.invert}
UNARY |= {"relu": lambda x: np.maximum(x, 0)}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
BINARY |= {"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or}
TESTS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
TESTS |= {"gt": np.greater, "ge": np.greater_equal}
# hivm's RoundMode, from 0.
ROUNDINGS = [np.rint, lambda x: np.trunc(x + np.copysign(0.5, x)), np.floor, np.ceil, np.trunc]


def widen_bfloat(bits):
    return (np.asarray(bits).astype(np.uint32) << np.uint32(16)).view(np.float32)


def narrow_bfloat(values):
    bits = np.array(values, np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def _as_type(value, type):
    if type == "bf16":
        return widen_bfloat(narrow_bfloat(value))[()]
    if type == "i1" or type.startswith("f"):
        return TYPES[type](value)
    half = 1 << int(type[1:]) - 1
    return (int(value) + half) % (2 * half) - half


def _from_bits(bits, type):
    if type == "bf16":
        return widen_bfloat(bits)[()]
    return np.array(bits, f"uint{type[1:]}").view(TYPES[type])[()]


SCALAR_HELPERS = {
    "as_type": _as_type,
    "from_bits": _from_bits,
    "divide": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
}


def find(name):
    if re.match("load_gm_to_ubuf|store_ubuf_to_gm", name):
        return _transfer
    if name.startswith("copy_ubuf_to_ubuf"):
        return _transfer
    if name.startswith("broadcast_"):
        return _instruction(lambda x: x, 1)
    if name.startswith("vsel_"):
        return _instruction(np.where, 3)
    if re.match(r"vcast_.*_with_(mode|temp|overflow)", name):
        return _cast(wraps=name.endswith("overflow"))
    if found := re.match(r"vcmps?_(\w\w)_", name):
        return _instruction(TESTS[found[1]], 2)
    if found := re.match(r"(?:enablevc_)?reduce_(sum|max|min)_([ar01]+)_", name):
        return _reduction(BINARY[found[1].replace("sum", "add")], re.sub("[01]", "", found[2]))
    op = name.partition("_")[0][1:]
    if op in UNARY:
        return _instruction(UNARY[op], 1)
    if op in BINARY or op[:-1] in BINARY:  # "adds" takes a scalar
        return _instruction(BINARY.get(op) or BINARY[op[:-1]], 2)
    raise NotImplementedError(f"the interpreter has no {name}")


def _transfer(source, target, mode=0, *padding):
    if mode or any(padding[1:]):
        raise NotImplementedError("a transfer that pads or accumulates")
    if source.sizes != target.sizes:
        raise Violation(f"a transfer of {source.sizes} to {target.sizes}")
    target.write(source.read())


def _finish(target, result, scratch):
    for memory in scratch:
        memory.poison()
    target.write(result)


def _instruction(function, sources):
    def run(*arguments):
        values = [x.read() if hasattr(x, "read") else x for x in arguments[:sources]]
        _finish(arguments[sources], np.array(function(*values)), arguments[sources + 1 :])

    return run


def _reduction(function, pattern):
    def run(source, target, *rest):
        *scratch, start = rest
        values, axis = source.read(), pattern.index("r")
        result = function.reduce(values, axis, values.dtype, keepdims=True, initial=start)
        _finish(target, result, scratch)

    return run


def _cast(wraps):
    def run(source, target, *rest):
        (mode,) = (x for x in rest if isinstance(x, int))
        values = np.array(source.read())
        to_integer = target.element.startswith("i")
        if values.dtype.kind == "f" and (to_integer or target.element == source.element):
            values = ROUNDINGS[mode](values)
        elif values.dtype.kind == "f" and mode != 0:
            raise NotImplementedError(f"rounding mode {mode} between floats")
        if to_integer and not wraps:  # the hardware saturates
            limits = np.iinfo(TYPES[target.element])
            within = (values > limits.min) & (values < limits.max)
            ends = np.where(values > 0, limits.max, np.where(values < 0, limits.min, 0))
            values = np.where(within, values.astype(limits.dtype), ends)
        _finish(target, values, [x for x in rest if not isinstance(x, int)])

    return run
