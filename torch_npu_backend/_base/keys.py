"""Cache keys."""

import functools
import hashlib
import json
from pathlib import Path

import torch

import npu_codegen


def cache_key(*parts: str) -> str:
    """A hash of `parts`, of PyTorch's version, and of our own source."""
    return hashlib.sha256(
        json.dumps([*parts, torch.__version__, _own_source()]).encode()
    ).hexdigest()


@functools.cache
def _own_source() -> str:
    digest = hashlib.sha256()
    for root in (Path(__file__).parents[1], Path(npu_codegen.__file__).parent):
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".h", ".cpp"):
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
