"""The scheme "w4": which layers get four bits, and their rounding, in bounded memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch import nn

from torch_npu_backend._api.quantization.calibration import Example
from torch_npu_backend._api.quantization.groups import in_groups
from torch_npu_backend._api.quantization.layers import Matrix, Weight, matrix_of
from torch_npu_backend._api.quantization.moments import Moments, gather, moments_bytes
from torch_npu_backend._api.quantization.scales import per_channel
from torch_npu_backend._api.quantization.selection import warn_of
from torch_npu_backend._base.notices import progress

SENSITIVE_SHARE = 1 / 5
# One pass over the examples may hold this much in moments, or as much as the model's parameters.
PASS_BYTES = 1 << 30


def round_to_four_bits(
    model: nn.Module,
    names: Mapping[nn.Module, str],
    tables: Collection[Matrix],
    examples: Sequence[Example],
    size: int,
    wide_bits: int,
) -> dict[Matrix, Weight]:
    """The weights of those layers among `names` that groups of `size` fit. `tables` are the ones
    that embeddings read too: their errors would go into every layer, so they keep `wide_bits`."""
    fitting = [matrix for matrix in dict.fromkeys(map(matrix_of, names)) if _fits(matrix, size)]
    warn_of(
        f"have 8-bit weights, since they are convolutions, or group_size={size} doesn't divide "
        "their inputs",
        [name for layer, name in names.items() if not _fits(matrix_of(layer), size)],
    )
    wide = {*tables, *_most_sensitive([matrix for matrix in fitting if matrix not in tables])}
    rounded = {
        matrix: replace(per_channel(matrix.values, wide_bits), group_size=size)
        for matrix in fitting
        if matrix in wide
    }
    narrow = [matrix for matrix in fitting if matrix not in wide]
    return rounded | _round_in_passes(model, names, narrow, examples, size)


def _fits(matrix: Matrix, size: int) -> bool:
    return matrix.values.dim() == 2 and matrix.values.shape[1] % size == 0


def _most_sensitive(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Those of `matrices`, which are in the model's order, where more bits do the most good.

    A small layer loses about as much as a large one, and costs less to widen. The layers at a
    model's two ends lose the most. Only shapes count, so an architecture has one layout."""
    sizes = [matrix.values.numel() for matrix in matrices]
    room, chosen = SENSITIVE_SHARE * sum(sizes), []
    for at in sorted(range(len(sizes)), key=lambda at: sizes[at] * min(at + 1, len(sizes) - at)):
        if sizes[at] <= room:
            room -= sizes[at]
            chosen.append(matrices[at])
    return chosen


def _round_in_passes(
    model: nn.Module,
    names: Mapping[nn.Module, str],
    matrices: Sequence[Matrix],
    examples: Sequence[Example],
    size: int,
) -> dict[Matrix, Weight]:
    """The model stays in floats meanwhile, so the result doesn't depend on the passes."""
    passes = _passes(matrices, max(PASS_BYTES, sum(x.nbytes for x in model.parameters())))
    rounded, unseen, scarce = {}, [], []
    with progress("rounding to 4 bits", len(passes) * len(examples) + len(matrices)) as bar:
        for part in passes:
            moments = {matrix: Moments(matrix.values, size) for matrix in part if examples}
            if seen := {x: moments[matrix_of(x)] for x in names if matrix_of(x) in moments}:
                gather(model, seen, names, examples, bar.update)
            unseen += [names[layer] for layer, each in seen.items() if not each.rows]
            scarce += [names[layer] for layer, each in seen.items() if 0 < each.rows < each.columns]
            seen.clear()  # so that each is freed once it is used
            for matrix in part:
                rounded[matrix] = in_groups(matrix.values, size, moments.pop(matrix, None))
                bar.update()
    warn_of("gain nothing from calibration, which didn't call them or gave them only zeros", unseen)
    warn_of("would gain from more calibration, as they saw fewer vectors than their width", scarce)
    return rounded


def _passes(matrices: Sequence[Matrix], most_bytes: int) -> list[list[Matrix]]:
    passes: list[list[Matrix]] = []
    room = 0
    for matrix in matrices:
        if moments_bytes(matrix.values) > room:
            passes.append([])
            room = most_bytes
        passes[-1].append(matrix)
        room -= moments_bytes(matrix.values)
    return passes
