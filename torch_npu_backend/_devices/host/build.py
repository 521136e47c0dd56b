"""From C++ units to one shared library, built in parallel."""

import functools
import hashlib
import threading
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.notices import progress
from torch_npu_backend._base.threads import side_by_side
from torch_npu_backend._devices.host.flags import (
    CUSTOM_FLAGS,
    GENERATED_FLAGS,
    LINK_FLAGS,
    NATIVE_FLAGS,
)
from torch_npu_backend._devices.host.manifest import is_generated
from torch_npu_backend._devices.toolchain import CORES, Compiler, folder_of

# The hand-written units are the same for every program, so they are built once per machine.
_native_objects: dict[str, bytes] = {}
_native_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


def build_library(
    compiler: Compiler, identity: str, sources: Mapping[str, bytes], cache: Cache
) -> bytes:
    headers = hashlib.sha256(b"".join(sources[n] for n in sorted(sources) if n.endswith(".h")))
    with folder_of(sources) as folder:

        def compile_unit(name: str) -> Path:
            target = Path(name).with_suffix(".o")
            if is_generated(name):
                compiler.run([*GENERATED_FLAGS, "-c", name], folder)
                return target
            key = cache_key(
                identity, headers.hexdigest(), hashlib.sha256(sources[name]).hexdigest()
            )
            with _native_locks[key]:
                if key not in _native_objects:
                    artifact = cache.get(key)
                    if artifact is None:
                        compiler.run([*NATIVE_FLAGS, "-c", name], folder)
                        artifact = Artifact({}, {"object": (folder / target).read_bytes()})
                        cache.put(key, artifact)
                    _native_objects[key] = bytes(artifact.files["object"])
            (folder / target).write_bytes(_native_objects[key])
            return target

        jobs = [functools.partial(compile_unit, name) for name in sources if name.endswith(".cpp")]
        with progress("building kernels", len(jobs)) as bar:
            objects = side_by_side(jobs, CORES + 1, bar.update)
        compiler.run([*objects, *LINK_FLAGS, "-o", "program.so"], folder)
        return (folder / "program.so").read_bytes()


def build_custom_kernel(compiler: Compiler, source: bytes) -> bytes:
    """A library of its own, so that its names can't clash with ours or another kernel's."""
    with folder_of({"custom_kernel.cpp": source}) as folder:
        include = Path(torch.__file__).parent / "include"
        compiler.run([*CUSTOM_FLAGS, "-I", include, "custom_kernel.cpp", "-o", "kernel.so"], folder)
        return (folder / "kernel.so").read_bytes()
