"""Runs the IR that Huawei's compiler hands to `hivmc`, block by block, at its planned addresses.

The IR is in MLIR's generic form, with views and affine maps expanded. It is translated to Python,
a statement for each op. Ops run in order, so a race between the hardware's pipes can't show.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ascend_double import instructions
from ascend_double.instructions import TYPES, Violation

UNIFIED_BUFFER_BYTES = 192 << 10
POISON = 0xFF  # NaN in every float type
DYNAMIC = -(2**63)

OP = re.compile(r'(?:(%\w+)(?::\d+)? = )?"([\w.]+)"\(([^)]*)\)(.*)')
MEMREF = re.compile(r"memref<((?:[?\d]+x)*)(\w+)")

SCALAR_OPS = {
    **{f"add{kind}": "{} + {}" for kind in "if"},
    **{f"sub{kind}": "{} - {}" for kind in "if"},
    **{f"mul{kind}": "{} * {}" for kind in "if"},
    **{"andi": "{} & {}", "ori": "{} | {}", "xori": "{} ^ {}", "select": "{1} if {0} else {2}"},
    **{"minsi": "min({}, {})", "maxsi": "max({}, {})", "divf": "np.divide({}, {})"},
    **{"maximumf": "np.maximum({}, {})", "minimumf": "np.minimum({}, {})"},
    **{"divsi": "divide({}, {})", "remsi": "{0} - divide({0}, {1}) * {1}"},
    **dict.fromkeys(("index_cast", "extui", "extsi", "trunci", "extf", "truncf"), "{}"),
    **{"sitofp": "{}", "uitofp": "{}", "fptosi": "int({})", "negf": "-{}"},
    **{"sqrt": "np.sqrt({})", "absf": "np.abs({})"},
}
INTEGER_TESTS = ["==", "!=", "<", "<=", ">", ">="]
FLOAT_TESTS = {1: "==", 2: ">", 3: ">=", 4: "<", 5: "<=", 13: "!="}


@dataclass(frozen=True)
class Memref:
    memory: np.ndarray  # the bytes of its allocation, from its base on
    element: str
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(memory, element, sizes):
        strides = [int(np.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
        return Memref(memory, element, 0, tuple(sizes), tuple(strides))

    def read(self):
        bits = np.unpackbits(self.memory, bitorder="little") if self.element == "i1" else None
        array = self._within(self.memory if bits is None else bits)
        return instructions.widen_bfloat(array) if self.element == "bf16" else array

    def write(self, values):
        if not self.memory.flags.writeable:
            raise Violation("a kernel writes to an input")
        if self.element == "i1":  # eight to a byte
            bits = np.unpackbits(self.memory, bitorder="little")
            self._within(bits)[...] = values
            self.memory[:] = np.packbits(bits, bitorder="little")
        else:
            narrow = instructions.narrow_bfloat if self.element == "bf16" else np.asarray
            self._within(self.memory)[...] = narrow(values)

    def poison(self):
        self._within(self.memory).view(np.uint8)[...] = POISON

    def at(self, *index):
        if not all(0 <= at < size for at, size in zip(index, self.sizes, strict=True)):
            raise Violation(f"a kernel indexes {self.sizes} at {index}")
        offset = self.offset + sum(map(int.__mul__, index, self.strides))
        return Memref(self.memory, self.element, offset, (), ())

    def _within(self, memory):
        type = np.dtype(TYPES[self.element])
        strides = [stride * type.itemsize for stride in self.strides]
        try:
            return np.ndarray(self.sizes, type, memory, self.offset * type.itemsize, strides)
        except (TypeError, ValueError):
            raise Violation(f"a kernel leaves a buffer of {self.memory.size} bytes") from None


class Kernel:
    def __init__(self, text):
        lines = [line.strip() for line in text.splitlines()]
        start = next(at for at, line in enumerate(lines) if "hacc.arg_type" in line)
        self.name = re.search(r'sym_name = "(\w+)"', lines[start])[1]
        self.roles = re.findall(r"#hacc.arg_type<(\w+)>", lines[start])
        self.parameters = [
            (element, _sizes(sizes)) for sizes, element in MEMREF.findall(lines[start + 1])
        ]
        self.blocks = int(re.search(r"hacc.block_dim = (\d+)", text)[1])
        self.calls = set(re.findall(r"callee = @(\w+)", text))
        count = lines[start + 1].count("%")
        if self.roles != ["input"] * (count - 1) + ["output"] or "<AIV>" not in lines[-1]:
            raise Violation(f"{self.name} is not a vector kernel of inputs and one output")
        names = {"np": np, "Memref": Memref, "replace": replace, **instructions.SCALAR_HELPERS}
        names |= {call: instructions.find(call) for call in self.calls}
        exec(_translate(lines[start + 1 :]), names)
        self._block = names["block"]

    def nbytes(self):
        return [int(np.prod(n)) * np.dtype(TYPES[e]).itemsize for e, n in self.parameters]

    def run(self, memories):
        """`memories` has the bytes of each parameter, and no more."""
        arguments = []
        for memory, (element, sizes), role in zip(
            memories, self.parameters, self.roles, strict=True
        ):
            memory = memory.view()
            memory.flags.writeable = role == "output"
            arguments.append(Memref.dense(memory, element, sizes))
        with np.errstate(all="ignore"):
            for index in range(self.blocks):
                core = Core(index)
                self._block(core, *arguments)
                if +core.flags:
                    raise Violation(f"{self.name} leaves flags set: {list(+core.flags)}")
        return arguments


class Core:
    def __init__(self, index):
        self.index, self.flags = index, Counter()
        self.buffer = np.full(UNIFIED_BUFFER_BYTES, POISON, np.uint8)

    def allocate(self, address, element, sizes):
        bits = 1 if element == "i1" else 8 * np.dtype(TYPES[element]).itemsize
        end = address + -(-int(np.prod(sizes)) * bits // 256) * 32  # whole blocks of 32 bytes
        if address % 32 or end > UNIFIED_BUFFER_BYTES:
            raise Violation(f"the unified buffer has no block from {address} to {end}")
        return Memref.dense(self.buffer[address:end], element, sizes)

    def flag(self, name, change):
        self.flags[name] += change
        if self.flags[name] not in (0, 1):
            raise Violation(f"the flag {name} is set twice, or awaited but never set")


def _sizes(text, dynamic=()):
    given = iter(dynamic)
    return [next(given) if size == "?" else int(size) for size in text.split("x")[:-1]]


def _name(value):
    return re.sub(r"#(\d+)", r"[\1]", value.strip().replace("%", "v"))


def _translate(lines):
    source = [f"def block(core, {', '.join(map(_name, re.findall(r'%arg[0-9]+', lines[0])))}):"]
    depth, rest = 1, iter(lines[1:])
    for line in rest:
        indent = "    " * depth
        if line.startswith("}, {"):
            source += [f"{indent[4:]}else:", f"{indent}pass"]
        elif line.startswith("})"):
            depth -= 1
        elif (found := OP.match(line))[2] == "func.return":
            break
        else:
            result, op, operands, tail = found.groups()
            operands = [_name(operand) for operand in operands.split(",") if operand]
            if op in ("scf.for", "scf.if"):
                if result:
                    raise NotImplementedError(line)
                counter = op == "scf.for" and _name(re.search(r"%\w+", next(rest))[0])
                header = f"for {counter} in range({', '.join(operands)})" if counter else None
                source.append(f"{indent}{header or f'if {operands[0]}'}:")
                depth += 1
            else:
                code = _expression(op, operands, tail)
                source.append(f"{indent}{_name(result)} = {code}" if result else indent + code)
    return "\n".join(source)


def _expression(op, operands, tail):
    type, listed = tail.rpartition(" -> ")[2], ", ".join(operands)
    shape = MEMREF.match(type)
    dialect, _, short = op.rpartition(".")
    match op:
        case "arith.constant":
            return _constant(re.search(r"value = (\S+?)(?: :|})", tail)[1], type)
        case "arith.cmpi" | "arith.cmpf":
            tests = INTEGER_TESTS if short == "cmpi" else FLOAT_TESTS
            return f" {tests[int(re.search(r'predicate = ([0-9]+)', tail)[1])]} ".join(operands)
        case _ if dialect in ("arith", "math"):
            code = SCALAR_OPS[short].format(*operands)
            return code if type == "index" else f"as_type({code}, {type!r})"
        case "func.call":
            return f"{re.search(r'callee = @([a-z0-9_]+)', tail)[1]}({listed})"
        case "hivm.hir.get_block_idx":
            return "core.index"
        case "hivm.hir.set_flag" | "hivm.hir.wait_flag":
            name = " ".join(re.findall(r"<((?:PIPE|EVENT)_\w+)>", tail) + operands)
            return f"core.flag({name!r}, {1 if short == 'set_flag' else -1})"
        case "hivm.hir.pipe_barrier" | "hivm.hir.set_mask_norm" | "scf.yield":
            return "pass"
        case "hivm.hir.pointer_cast":
            return f"core.allocate({operands[0]}, {shape[2]!r}, {_listed(shape[1], operands[1:])})"
        case "memref.view":
            memory = f"{operands[0]}.memory[{operands[0]}.offset + {operands[1]}:]"
            return f"Memref.dense({memory}, {shape[2]!r}, {_listed(shape[1], operands[2:])})"
        case "memref.cast":
            return listed
        case "hivm.hir.bitcast":
            return f"replace({listed}, element={shape[2]!r})"
        case "memref.extract_strided_metadata":
            return f"({listed}, {listed}.offset, *{listed}.sizes, *{listed}.strides)"
        case "memref.reinterpret_cast":
            base, given = operands[0], iter(operands[1:])
            offset, sizes, strides = (
                "".join(
                    f"{next(given) if int(n) == DYNAMIC else n}," for n in re.findall(r"-?\d+", s)
                )
                for s in re.findall(r"static_\w+ = array<i64([^>]*)>", tail)
            )
            return f"Memref({base}.memory, {base}.element, {offset} ({sizes}), ({strides}))"
        case "memref.dim":
            return f"{operands[0]}.sizes[{operands[1]}]"
        case "memref.load":
            return f"as_type({operands[0]}.at({', '.join(operands[1:])}).read(), {type!r})"
        case "memref.store":
            return f"{operands[1]}.at({', '.join(operands[2:])}).write({operands[0]})"
    raise NotImplementedError(f"the interpreter has no {op}")


def _listed(sizes, dynamic):
    return f"({''.join(f'{size},' for size in _sizes(sizes, dynamic))})"


def _constant(text, type):
    if text in ("true", "false"):
        return text.title()
    if type.startswith("i"):
        return text
    return f"from_bits({text}, {type!r})" if text.startswith("0x") else f"as_type({text}, {type!r})"
