"""From C++ units to one shared library, built in parallel."""

import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from npu_codegen.render.cpp.task_code import NATIVE
from torch_npu_backend.artifacts.cache import Cache
from torch_npu_backend.artifacts.format import Artifact
from torch_npu_backend.artifacts.keys import cache_key
from torch_npu_backend.devices.host.toolchain import (
    GENERATED_FLAGS,
    LINK_FLAGS,
    NATIVE_FLAGS,
    Compiler,
)
from torch_npu_backend.notices import progress

# The hand-written units are the same for every program, so they are built once per machine.
_native_objects: dict[str, bytes] = {}
_native_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


def build_library(
    compiler: Compiler,
    identity: str,
    generated: Sequence[str],
    native: Sequence[Path],
    cache: Cache,
) -> bytes:
    with tempfile.TemporaryDirectory(prefix="npu-build-") as name:
        folder = Path(name)

        def compile_generated(index: int, source: str) -> str:
            (folder / f"unit{index}.cpp").write_text(source, encoding="ascii")
            compiler.run([*GENERATED_FLAGS, "-I", NATIVE, "-c", f"unit{index}.cpp"], folder)
            return f"unit{index}.o"

        def compile_native(source: Path) -> str:
            key, target = cache_key(identity, source.name), folder / f"{source.stem}.o"
            with _native_locks[key]:
                if key not in _native_objects:
                    artifact = cache.get(key)
                    if artifact is None:
                        compiler.run([*NATIVE_FLAGS, "-c", source], folder)
                        artifact = Artifact({}, {"object": target.read_bytes()})
                        cache.put(key, artifact)
                    _native_objects[key] = artifact.files["object"]
            target.write_bytes(_native_objects[key])
            return target.name

        count = len(generated) + len(native)
        with ThreadPoolExecutor(count) as pool, progress("building kernels", count) as bar:
            jobs = [pool.submit(compile_generated, *unit) for unit in enumerate(generated)]
            jobs += [pool.submit(compile_native, source) for source in native]
            for _ in as_completed(jobs):
                bar.update()
        compiler.run([*(job.result() for job in jobs), *LINK_FLAGS, "-o", "program.so"], folder)
        return (folder / "program.so").read_bytes()
