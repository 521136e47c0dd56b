"""A folder laid out like CANN's, with Huawei's headers and our stand-ins for the rest."""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib.util
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

from ascend_double.operators import C_TYPES, OPERATORS, parameters_of
from ascend_double.runtime import Runtime
from torch_npu_backend._devices.toolchain import find_compiler

# Only its headers are used. Installed without CANN, it would break `import torch`.
HEADERS_WHEEL = "torch-npu==2.14.0"
HEADERS = "torch_npu/include/acl/"
VERSION = "0.0.double"

# In place of the compiler's last step: the "binary" is the IR that it was given.
HIVMC = """#!/bin/sh
[ "$1" = --version ] && exit 0
for output; do :; done
exec {opt} "$1" -o "$output.o" --expand-strided-metadata --lower-affine \\
    --mlir-print-op-generic --mlir-print-local-scope --mlir-disable-threading
"""

_runtime = Runtime()


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)
def _handler(name, words, count):
    return _runtime.serve(name.decode(), words[:count])


def compiler_folder():
    spec = importlib.util.find_spec("ascendnpuir")
    return spec and Path(spec.origin).parent


@functools.cache
def root():
    folder = Path(tempfile.mkdtemp(prefix="cann double "))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name in ("bin", "lib64", "include", "x86_64-linux"):
        (folder / name).mkdir()
    (folder / "x86_64-linux/ascend_toolkit_install.info").write_text(f"version={VERSION}\n")
    _unpack_headers(folder)
    _build_libraries(folder)
    opt = shlex.quote(str(compiler_folder() / "bin/bishengir-opt"))
    (folder / "bin/hivmc").write_text(HIVMC.format(opt=opt))
    (folder / "bin/hivmc").chmod(0o755)
    return folder


def _unpack_headers(folder):
    wheel = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
    command = [sys.executable, "-m", "pip", "download", "--no-deps", *wheel, HEADERS_WHEEL]
    done = subprocess.run([*command, "--dest", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = folder.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(
            folder, [name for name in archive.namelist() if name.startswith(HEADERS)]
        )
    (folder / HEADERS).rename(folder / "include/acl")
    path.unlink()


def _build_libraries(folder):
    lines = []
    for name in OPERATORS:
        planner = [*(C_TYPES[type] for type in parameters_of(name)), "uint64_t*", "void**"]
        launcher = ["void*", "uint64_t", "void*", "aclrtStream"]
        for function, types in ((f"{name}GetWorkspaceSize", planner), (name, launcher)):
            declared = ", ".join(f"{type} a{index}" for index, type in enumerate(types))
            passed = ", ".join(f"a{index}" for index in range(len(types)))
            lines.append(f"FORWARD(int, {function}, ({declared}), {passed})\n")
    (folder / "operators.h").write_text("".join(lines))
    library, source = folder / "lib64/libascendcl.so", Path(__file__).with_name("forward.cpp")
    find_compiler().run(["-shared", "-fPIC", "-I.", "-Iinclude", source, "-o", library], folder)
    for name in ("libnnopbase.so", "libopapi.so"):
        library.with_name(name).symlink_to(library.name)
    handler = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "double_handler")
    handler.value = ctypes.cast(_handler, ctypes.c_void_p).value


@contextlib.contextmanager
def installed():
    """The product finds the double. At the end, nothing may have been misused, or be left."""
    global _runtime
    _runtime = runtime = Runtime()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASCEND_HOME_PATH", str(root()))
        runtime.aclrtSetDevice(0)  # an earlier use may have started the product's session
        yield runtime
        torch.compiler.reset()
        assert not leaks(runtime), f"these have leaked: {runtime.leaks()}"
        assert not runtime.violations, "\n".join(runtime.violations)


def leaks(runtime):
    """What is still allocated once Python has let go of all that it can."""
    for generation in (1, 2):
        if runtime.leaks():
            gc.collect(generation)
    return runtime.leaks()


def missing_from_bitcode(kernels):
    """The functions that `kernels` call, and that `hivmc` would not find to link."""
    calls = {call for kernel in kernels for call in kernel.calls}
    return {call for call in calls if f"_mlir_ciface_{call}".encode() not in _bitcode()}


@functools.cache
def _bitcode():
    return (compiler_folder() / "lib/meta_op.aiv.c220.bc").read_bytes()
