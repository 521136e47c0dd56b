"""Which layers of a model are quantized, and which of them get more bits."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from torch_npu_backend._base.errors import OptionError
from torch_npu_backend._base.options import nearest

SENSITIVE_SHARE = 1 / 5


def exempted(model: nn.Module, exempt: Iterable[str] | str | None) -> set[nn.Module]:
    """The modules that `exempt` names or matches, and all inside them."""
    if not isinstance(exempt, Iterable | None):
        raise OptionError(f"exempt must be a list of names, not {type(exempt).__name__}")
    modules = dict(model.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for given in exempt.replace(",", " ").split() if isinstance(exempt, str) else exempt or ():
        if not isinstance(given, str):
            raise OptionError(f"exempt takes the names of layers, not {type(given).__name__}")
        # People copy names from code too: layers[3] is layers.3.
        pattern = re.sub(r"\[(\d+)\]", r".\1", given.strip()).strip(".")
        names = [name for name in modules if fnmatchcase(name, pattern)]
        names = names or [name for name in modules if fnmatchcase(name.lower(), pattern.lower())]
        if not names:
            ends = [name for name in modules if name.endswith(f".{pattern}")]
            hint = f"*.{pattern}" if ends else nearest(pattern, list(modules))
            raise OptionError(f"the model has no layer {given!r} to exempt: did you mean {hint!r}?")
        found.update(inner for name in names for inner in modules[name].modules())
    return found


def most_sensitive(weights: Sequence[Tensor]) -> set[Tensor]:
    """Those of `weights`, which are in the model's order, where more bits do the most good.

    A small layer loses about as much as a large one, and costs less to widen. The layers at a
    model's two ends lose the most. Only shapes count, so an architecture has one layout."""

    def cost(index: int) -> int:
        return weights[index].numel() * min(index + 1, len(weights) - index)

    room, chosen = SENSITIVE_SHARE * sum(weight.numel() for weight in weights), set()
    for index in sorted(range(len(weights)), key=cost):
        if weights[index].numel() <= room:
            room -= weights[index].numel()
            chosen.add(weights[index])
    return chosen
