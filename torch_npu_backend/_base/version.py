"""The versions that packages record, and that a bug report needs."""

import importlib.metadata

import torch


def versions() -> dict[str, str]:
    try:
        own = importlib.metadata.version("torch-npu-backend")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        own = "unknown"
    return {"torch-npu-backend": own, "torch": str(torch.__version__)}
