"""A project's README, and the example in it."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator

from npu_codegen.formats.cpp import braces, string_literal
from torch_npu_backend._deploy.ports import Port, input_ports, output_ports
from torch_npu_backend._deploy.templates import filled
from torch_npu_backend._deploy.values import type_code
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import evaluate, format_size, symbols_in
from torch_npu_backend._run.manifest import FORWARD, Manifest, Method

MOST_TRIED = 4096  # sets of sizes, for one that meets the model's conditions


def render_readme(manifest: Manifest, name: str, example: bytes, notes: Iterable[str]) -> bytes:
    count = len(input_ports(manifest.methods[FORWARD].general.signature))
    sections = ("\n".join(_section(*each)) for each in manifest.methods.items())
    return filled(
        "README.md",
        name=name,
        device=_code(manifest.device),
        files="".join(f" input{at}.npy" for at in range(count)),
        methods="\n\n".join(sections),
        notes="".join(f"\n{section}" for section in notes if section),
        example=example.decode(),
    )


def _code(text: str) -> str:
    """Whatever `text` holds, it stays inside a code span, and inside a table's cell."""
    plain = (c if c.isprintable() and c not in "`|<" else f"\\u{ord(c):04x}" for c in text)
    return f"`{''.join(plain)}`"


def _section(name: str, method: Method) -> Iterator[str]:
    signature = method.general.signature
    yield f"### {_code(name)}\n\n| Tensor | Name | dtype | Shape |\n|---|---|---|---|"
    sides = {"Input": [*input_ports(signature).values()], "Output": output_ports(method)}
    for side, ports in sides.items():
        for at, port in enumerate(ports):
            label = f"{side} {at}{', written to' if port.written else ''}"
            cells = map(_code, (port.name, format_size(port.dtype), _shape(port, signature)))
            yield f"| {label} | {' | '.join(cells)} |"
    notes = [
        f"{_code(name)} is from {s.smallest} {'up' if s.max is None else f'to {s.max}'}."
        for name, s in signature.symbols.items()
    ]
    notes += [f"The sizes must meet {_code(format_size(c))}." for c in signature.conditions]
    for entry in signature.inputs:
        if not entry.tensor:
            how = "is an int, which is" if entry.is_size else "is fixed at"
            notes.append(f"{_code(entry.label)} {how} {_code(format_size(entry.value))}.")
    if notes:
        yield "\n" + "\n".join(f"- {note}" for note in notes)


def _shape(port: Port, signature: Signature) -> str:
    if port.rank_varies:
        return "?"
    known = (n is not None and symbols_in(n) <= signature.symbols.keys() for n in port.shape)
    sizes = (format_size(n) if ok else "?" for n, ok in zip(port.shape, known, strict=True))
    return f"[{', '.join(re.sub(r'^[(](.*)[)]$', lambda found: found[1], n) for n in sizes)}]"


def render_example(method: Method, name: str) -> bytes:
    signature = method.general.signature
    ports, symbols, lines = input_ports(signature), _some_sizes(signature), []
    for at, (position, port) in enumerate(ports.items()):
        shape, entry = evaluate(port.shape, symbols), signature.inputs[position]
        kind = "char" if entry.tensor else "int64_t"
        size = f"({math.prod(shape) * port.dtype.itemsize})"
        start = size if entry.tensor else braces(evaluate(entry.value, symbols))
        layout = f"{type_code(port.dtype)}, {len(shape)}, shape{at}.data()"
        lines += [
            f"  std::vector<{kind}> data{at}{start};  // {string_literal(port.name)}",
            f"  std::vector<int64_t> shape{at}{braces(*shape)};",
            f"  inputs.push_back(npu_tensor(data{at}.data(), {layout}));",
        ]
    counts = {"input_count": len(ports), "output_count": len(output_ports(method))}
    return filled("example.cpp", name=name, inputs="".join(f"{x}\n" for x in lines), **counts)


def _some_sizes(signature: Signature) -> dict[str, int]:
    symbols = signature.symbols
    reach = round(MOST_TRIED ** (1 / max(len(symbols), 1)))
    ranges = (range(s.min, (s.max or s.min + reach) + 1)[:reach] for s in symbols.values())
    choices = [dict(zip(symbols, values, strict=True)) for values in itertools.product(*ranges)]
    return next((c for c in choices if all(evaluate(signature.conditions, c))), choices[0])
