"""Choosing a model's modules by name, as `cpu_modules` and `quantize`'s `exempt` do."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from torch import nn

from torch_npu_backend._base.errors import OptionError
from torch_npu_backend._base.options import nearest


def matching(names: Collection[str], given: str) -> list[str]:
    if given in names:
        return [given]
    exact = [name for name in names if fnmatchcase(name, _dotted(given))]
    return exact or [name for name in names if fnmatchcase(name.lower(), _dotted(given).lower())]


def modules_matching(model: nn.Module, given: str, purpose: str) -> set[nn.Module]:
    """With all inside them. Raises if there are none."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if names := matching(modules, given):
        return {inner for name in names for inner in modules[name].modules()}
    pattern = _dotted(given)
    is_end = any(name.endswith(f".{pattern}") for name in modules)
    hint = f"*.{pattern}" if is_end else nearest(pattern, modules)
    advice = f": did you mean {hint!r}?" if hint else ""
    raise OptionError(f"the model has no layer {given!r} {purpose}{advice}")


def _dotted(given: str) -> str:
    """People copy names from code too: layers[3] is layers.3."""
    return re.sub(r"\[(\d+)\]", r".\1", given.strip()).strip(".")
