"""A MindSpore Lite model, or `.ms` file: a flatbuffer of tensors, and of the ops that make them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np

TYPES = {"bool": 30, "int8": 32, "int32": 34, "float16": 42, "float32": 43}
CONSTANT, COMPUTED, NHWC, INTEGER_OP = 0, 2, 1, 5
# From the format's ops.fbs: each op's number, and the number and type of each field that we set.
OPS = {
    **{"Activation": 2, "AddFusion": 5, "BroadcastTo": 27, "Cast": 28, "Concat": 31},
    **{"Conv2DFusion": 35, "DivFusion": 47, "Equal": 53, "ExpFusion": 55, "Floor": 63, "Log": 79},
    **{"Gather": 69, "LayerNormFusion": 75, "Less": 77, "LessEqual": 78, "MatMulFusion": 89},
    **{"Maximum": 90, "MaxPoolFusion": 92, "Minimum": 96, "MulFusion": 99, "NotEqual": 103},
    **{"PowFusion": 110, "QuantDTypeCast": 113, "ReduceFusion": 118, "Reshape": 119, "Round": 125},
    **{"Sin": 133, "SliceFusion": 135, "Softmax": 138, "Sqrt": 146, "SubFusion": 152},
    **{"Transpose": 162, "Where": 168, "Erf": 178},
}
FIELDS = {
    **{"kind": (0, "i1"), "by_tanh": (4, "?"), "axis": (0, "i8"), "shape": (0, "i8")},
    **{"format": (0, "i4"), "kernel": (1, "i8"), "stride": (2, "i8"), "dilation": (3, "i8")},
    **{"pads": (5, "i8"), "groups": (7, "i8"), "channels": (8, "i8"), "filters": (9, "i8")},
    **{"pool": (0, "i8"), "pool_stride": (1, "i8"), "pool_pads": (2, "i8"), "layout": (5, "i4")},
    **{"eps": (1, "f4"), "affine": (2, "?"), "first_parameter": (3, "i8"), "target": (1, "i8")},
    **{"keeps_axes": (0, "?"), "mode": (1, "i1"), "coefficient": (3, "f4"), "source": (0, "i8")},
    "transposes_second": (1, "?"),
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """An op's result, a constant, or else an input."""

    dtype: str
    shape: tuple[int, ...]
    op: str | None = None
    inputs: Sequence["Tensor"] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)
    data: np.ndarray | None = None
    steps: Sequence[tuple[float, int]] = ()  # if quantized: a scale and a zero, or one per filter


def constant(values: Any, dtype: str = "int32", steps: Sequence[tuple[float, int]] = ()) -> Tensor:
    return Tensor(dtype, np.shape(values), data=np.asarray(values), steps=steps)


def needed_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Each after its inputs."""
    found: dict[Tensor, None] = {}
    pending = list(reversed(outputs))
    while pending:
        if missing := [x for x in pending[-1].inputs if x not in found]:
            pending += reversed(missing)
        else:
            found[pending.pop()] = None
    return list(found)


def serialize(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> memoryview:
    """Raises `BuilderSizeError` beyond 2 GiB."""
    numbers = {x: at for at, x in enumerate(dict.fromkeys([*inputs, *needed_for(outputs)]))}
    names = {x: f"input{at}" for at, x in enumerate(inputs)}
    names |= {x: f"output{at}" for at, x in enumerate(outputs)}
    builder, stored = flatbuffers.Builder(), dict[bytes, int]()

    def write(value: Any) -> int:
        """A dict is a table, by the numbers of its fields. Equal bytes are stored once."""
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, bytes):
            return stored.get(value) or stored.setdefault(value, builder.CreateByteVector(value))
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            return builder.CreateVectorOfTables(list(map(write, value)))
        parts = {at: x if isinstance(x, np.generic) else write(x) for at, x in value.items()}
        builder.StartObject(max(value, default=-1) + 1)
        for at, part in parts.items():
            if isinstance(part, np.generic):
                getattr(builder, f"Prepend{part.dtype.name.title()}Slot")(at, part.item(), None)
            else:
                builder.PrependUOffsetTRelativeSlot(at, part, 0)
        return builder.EndObject()

    def listed(tensors: Sequence[Tensor]) -> np.ndarray:
        return np.array([numbers[x] for x in tensors], np.uint32)

    def tensor(x: Tensor) -> dict[int, Any]:
        kind, shape = COMPUTED if x.data is None else CONSTANT, np.array(x.shape or [1], np.int32)
        table: dict[int, Any] = {0: np.int32(kind), 1: np.int32(TYPES[x.dtype]), 2: shape}
        table[7] = [{0: np.float64(scale), 1: np.int32(z), 6: np.True_} for scale, z in x.steps]
        table |= {3: np.int32(NHWC), 9: names.get(x, f"tensor{numbers[x]}")}
        return table if x.data is None else table | {6: x.data.astype(x.dtype, "C").tobytes()}

    def node(x: Tensor) -> dict[int, Any]:
        fields = {FIELDS[k][0]: np.array(v, FIELDS[k][1])[()] for k, v in x.fields.items()}
        table = {0: f"{x.op}{numbers[x]}", 2: {0: np.uint8(OPS[str(x.op)]), 1: fields}}
        kind = np.int32(INTEGER_OP * (x.dtype == "int8"))
        return table | {3: listed(x.inputs), 4: listed([x]), 5: kind}

    nodes, first, last = [node(x) for x in numbers if x.op], listed(inputs), listed(outputs)
    steps = np.arange(len(nodes), dtype=np.uint32)
    main = {0: "main", 1: first, 2: last, 3: steps, 4: listed([*numbers])}
    model = {0: "model", 1: "MindSpore Lite 2.0.0", 3: first, 4: last, 6: nodes, 8: [main]}
    builder.Finish(write(model | {7: list(map(tensor, numbers))}), b"MSL2")
    return memoryview(builder.Bytes)[builder.Head() :]
