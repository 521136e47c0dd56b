"""The call that a model is traced with, and the same call at other sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.torch_private import pytree
from torch_npu_backend._frontend.nodes import why_not_plain

# From a leaf's position, one of its axes and that axis's `Dim`, to a new `Dim`. An int has neither
# a position nor an axis.
DimMap = Callable[[int | None, int | None, Any], Any]


@dataclass(frozen=True)
class Example:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any

    @staticmethod
    def of(
        module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> "Example":
        if isinstance(
            dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs
        ):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        args, kwargs = pytree.tree_map_only(torch.Tensor, _copy, (tuple(args), dict(kwargs)))
        return Example(module, tuple(args), dict(kwargs), dynamic_shapes)

    def map_dims(self, function: DimMap) -> Any:
        """`dynamic_shapes` with each `Dim` replaced."""
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        positions = {id(leaf): position for position, leaf in enumerate(leaves)}

        def of_leaf(path: Any, leaf: Any, dims: Any) -> Any:
            if dims is None or not isinstance(leaf, torch.Tensor):
                return dims and function(None, None, dims)
            axes = dims.items() if isinstance(dims, dict) else enumerate(dims)
            at, rank = positions[id(leaf)], leaf.dim()
            return {axis: function(at, axis % rank, dim) for axis, dim in axes if dim is not None}

        named: Any = torch_private.combine_args(self.module, self.args, self.kwargs)
        shapes = self.dynamic_shapes
        # From PyTorch 2.14, the members of **kwargs may be named at the top level.
        if nest := getattr(torch.export.dynamic_shapes, "_normalize_dynamic_shapes", None):
            shapes = nest(shapes, self.module, self.args, self.kwargs)
        if not isinstance(shapes, dict):
            named = type(shapes)(named.values())
        return torch_private.map_dynamic_shapes(of_leaf, named, shapes)

    def resized(self, sizes: Sequence[Any], dims: DimMap) -> "Example":
        """`sizes` has a smaller shape for each tensor, and a value or None for other leaves."""
        leaves, tree = pytree.tree_flatten((self.args, self.kwargs))
        for position, size in enumerate(sizes):
            if isinstance(size, list):
                leaves[position] = _copy(leaves[position][tuple(map(slice, size))])
            elif size is not None:
                leaves[position] = size
        args, kwargs = pytree.tree_unflatten(leaves, tree)
        return Example(self.module, args, kwargs, self.map_dims(dims))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy has no gaps, and one tensor given twice would be traced as one input."""
    require_plain("an argument", tensor)
    with torch.inference_mode(False):
        return tensor.detach().clone()


def require_plain(what: str, tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise UnsupportedError(f"{what} can't go in a package: {why_not_plain(tensor)}")
