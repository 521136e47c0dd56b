"""ATen ops as Graph nodes, a file per family. Importing a family fills the table."""

from torch_npu_backend._frontend.ops import (
    activations,
    arithmetic,
    attention_layers,
    creation,
    indexing,
    linear,
    losses,
    normalization,
    quantization,
    reductions,
    rewrites,
    scalars,
    standalone,
    views,
    window_gradients,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention_layers",
    "creation",
    "indexing",
    "linear",
    "losses",
    "normalization",
    "quantization",
    "reductions",
    "rewrites",
    "scalars",
    "standalone",
    "views",
    "window_gradients",
    "windows",
]
