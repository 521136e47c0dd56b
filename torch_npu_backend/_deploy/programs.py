"""What a deployed model does around a program of any device: pad its tensors, and try it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from npu_codegen.formats.cpp import Tables, braces, float_literal, integer_literal, string_literal
from torch_npu_backend._deploy.values import require_rank, type_code
from torch_npu_backend._run.padding import Padding
from torch_npu_backend._run.replay import Replay
from torch_npu_backend._run.typed_json import from_json


def program_row(tables: Tables, device: int, number: int, manifest: Mapping[str, Any]) -> str:
    """Its `StoredProgram`, of native/package.h."""
    padding = replay = "nullptr"
    if "padding" in manifest:
        padding = _padding(tables, from_json(Padding, manifest["padding"]))
    if "replay" in manifest:
        digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
        replay = _replay(tables, from_json(Replay, manifest["replay"]), f"trial-{digest[:32]}")
    return braces(device, number, tables.add("int", manifest["updates"]), padding, replay)


def _padding(tables: Tables, padding: Padding) -> str:
    rooms = (braces(room.least, room.most) for room in padding.rooms)
    lengths = (
        braces(n.size, type_code(n.dtype), n.dividend is not None, n.dividend or 0)
        for n in padding.lengths
    )
    tensors = []
    for axes in (*padding.inputs, *padding.outputs):
        parts = [braces(axis, size) for axis, sizes in enumerate(axes or ()) for size in sizes]
        require_rank(len(parts))
        tensors.append(tables.add("Padding::Part", parts))
    row = braces(
        tables.add("Padding::Room", rooms),
        tables.add("Padding::Length", lengths),
        tables.add("List<Padding::Part>", tensors),
    )
    return tables.add("Padding", [row])


def _replay(tables: Tables, replay: Replay, key: str) -> str:
    inputs = [
        braces(
            *map(float_literal, (noise.low, noise.high)),
            *(integer_literal(int(end) if noise.whole else 0) for end in (noise.low, noise.high)),
            noise.whole,
            noise.masked,
            tables.add("double", map(float_literal, noise.pattern)),
        )
        for noise in replay.inputs
    ]
    layouts = (n for shape, strides in replay.layouts for n in (len(shape), *shape, *strides))
    answers = [
        braces(tables.add("double", map(float_literal, sample)), float_literal(scale))
        for sample, scale in zip(replay.answers, replay.scales, strict=True)
    ]
    row = braces(
        tables.add("Replay::Input", inputs),
        tables.add("i64", layouts),
        tables.add("i64", replay.sizes),
        tables.add("Replay::Answer", answers),
        float_literal(replay.tolerance.share),
        replay.tolerance.tips,
        string_literal(key),
    )
    return tables.add("Replay", [row])
