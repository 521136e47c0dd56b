"""State as the NPU takes it. It is narrowed and measured once, and from then on row by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torch_npu_backend._devices.hexagon.boundary import extremes
from torch_npu_backend._devices.mirrors import Mirror, mark_current
from torch_npu_backend._devices.rows import Rows


@dataclass
class Narrowed:
    values: torch.Tensor
    ends: list[float]  # the least and the greatest, before they were narrowed


def bring_up_to_date(mirror: Mirror, tensor: torch.Tensor) -> Narrowed:
    if not mirror.is_current:
        with torch.inference_mode(False):  # a later call may be outside that mode
            values = torch.empty(tensor.shape, dtype=torch.float16, device="cpu")
        mirror.copy = Narrowed(values.copy_(tensor.detach()), extremes(tensor.detach()))
        mark_current(mirror, tensor)
    return mirror.copy


def write_rows(
    all_rows: Sequence[Rows], inputs: Sequence[torch.Tensor], mirrors: Mapping[int, Mirror]
) -> None:
    for rows in all_rows:
        tensor, mirror = inputs[rows.position], mirrors.get(rows.position)
        if mirror is None:
            rows.write_to(tensor)
            continue
        narrowed, old = mirror.copy, extremes(rows.read_from(tensor))
        rows.write_to(tensor)
        written = rows.read_from(tensor)  # of two writes to one row, only one is there
        rows.write_to(narrowed.values, written)
        (least, most), new = narrowed.ends, extremes(written)
        # An end that was overwritten may have been the only one. A NaN fails both tests.
        if (new[0] <= least or old[0] > least < new[0]) and (
            new[1] >= most or old[1] < most > new[1]
        ):
            narrowed.ends = [min(least, new[0]), max(most, new[1])]
        else:
            narrowed.ends = extremes(tensor.detach())
