"""Which layers of a model are quantized, and what the user is told of the others."""

import os
import traceback
import warnings
from collections.abc import Iterable, Sequence

from torch import nn

from torch_npu_backend._base.errors import OptionError
from torch_npu_backend._base.patterns import modules_matching


def exempted(model: nn.Module, exempt: Iterable[str] | str | None) -> set[nn.Module]:
    """The modules that `exempt` names or matches, and all inside them."""
    if not isinstance(exempt, Iterable | None):
        raise OptionError(f"exempt must be a list of names, not {type(exempt).__name__}")
    found: set[nn.Module] = set()
    for given in exempt.replace(",", " ").split() if isinstance(exempt, str) else exempt or ():
        if not isinstance(given, str):
            raise OptionError(f"exempt takes the names of layers, not {type(given).__name__}")
        found |= modules_matching(model, given, "to exempt")
    return found


def warn_of(what: str, names: Sequence[str]) -> None:
    """Points at the line that called `quantize`."""
    if not names:
        return
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
    folders = [os.path.dirname(frame.filename) for frame in reversed(traceback.extract_stack())]
    # Between `quantize` and its caller is the frame of its decorator.
    level = folders.count(folders[0]) + 2
    warnings.warn(f"npu.quantize: some layers {what}: {listed}", stacklevel=level)
