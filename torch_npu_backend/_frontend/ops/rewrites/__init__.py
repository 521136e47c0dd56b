"""Ops that `host` leaves to ATen's kernels, spelled in the few that an NPU has."""

from torch_npu_backend._frontend.ops.rewrites import images, ranking, sequences, transposed

__all__ = ["images", "ranking", "sequences", "transposed"]
