"""Build the hand-written kernels for other compilers and vector units, and check their results.

Targets for a matrix unit check only the products that can use one. `model` ones run x86's units as
a software model of their instructions, and again with AMX's tiles denied.

On Debian x86-64: apt install clang g++-aarch64-linux-gnu qemu-user
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

import harness
from npu_codegen.targets.host.task_code import NATIVE
from torch_npu_backend._devices.host.flags import CPU_FLAGS, NATIVE_FLAGS
from torch_npu_backend._devices.toolchain import CORES

CHECKS = Path(__file__).parents[2] / "tests/codegen/native/checks.cpp"
NAMES = (
    "parallel",
    "matmul",
    "convolution",
    "winograd",
    "window",
    "attention",
    "packed",
    "images",
    "units",
)
# These need PyTorch, or check nothing.
UNCHECKED = ("bridge", "draws", "limits", "program")
UNITS = sorted(path for path in NATIVE.glob("*.cpp") if path.stem not in UNCHECKED)
PRODUCTS = (
    "parallel",
    "matmul",
    "gemm",
    "gemm_pairs",
    "packed_product",
    "packed_halves",
    "packed_integer",
    "packed_offset",
    "packed_integer_winograd",
)
MODEL = ("-include", str(CHECKS.with_name("x86_model.h")))


@dataclass(frozen=True)
class Target:
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    needs: str | None = None  # a capability of this CPU, to run it
    only_units: bool = False


X86 = {
    "sse": (("-march=x86-64-v2",), "sse4_2"),
    "avx2": (("-march=x86-64-v3",), "avx2"),
    "16-lanes": (("-march=x86-64-v3", "-DNPU_LANES=16"), "avx2"),
    "avx512": (("-march=x86-64-v4",), "avx512_bw"),
    "avx512-vnni": (("-march=x86-64-v4", "-mavx512vnni"), "avx512_vnni"),
}
AVX512_BF16 = ("-march=x86-64-v4", "-mavx512vnni", "-mavx512bf16")
X86_UNITS = {
    "avx-vnni": (("-march=x86-64-v3", "-mavxvnni"), "avx_vnni"),
    "avx512-bf16": (AVX512_BF16, "avx512_bf16"),
    "amx": ((*AVX512_BF16, "-mamx-tile", "-mamx-int8", "-mamx-bf16"), "amx_bf16"),
    "model-8-lanes": (("-march=x86-64-v3", *MODEL), "avx2"),
    "model-16-lanes": (("-march=x86-64-v3", "-DNPU_LANES=16", *MODEL), "avx2"),
}
ARM_COMPILERS = {
    "g++": ("aarch64-linux-gnu-g++", "-static"),
    "clang++": ("clang++", "--target=aarch64-linux-gnu", "-static"),
}
ARM = {
    "neon": (),
    "arm-dot": ("-march=armv8.2-a+dotprod",),
    "arm-i8mm-bf16": ("-march=armv8.2-a+dotprod+i8mm+bf16",),
}
# Quantized weights have dot products of their own for these, which only the other checks reach.
OWN_DOTS = {"avx-vnni", "model-8-lanes", "arm-dot"}
ONLY_UNITS = {*X86_UNITS, "arm-i8mm-bf16"} - OWN_DOTS
TARGETS = {
    **{
        f"{compiler}-{name}": Target((compiler, *flags), (), needs, name in ONLY_UNITS)
        for compiler in ("g++", "clang++")
        for name, (flags, needs) in (X86 | X86_UNITS).items()
    },
    **{
        f"{compiler}-{name}": Target(
            (*command, *flags), ("qemu-aarch64", "-cpu", "max"), None, name in ONLY_UNITS
        )
        for compiler, command in ARM_COMPILERS.items()
        for name, flags in ARM.items()
    },
}


def check(name: str) -> harness.Row:
    target = TARGETS[name]
    row = {"target": name, "built": "no", "result": "FAILED"}
    if missing := [t for t in (target.compiler[0], *target.emulator[:1]) if not shutil.which(t)]:
        return row | {"result": f"not run: no {missing[0]}"}
    flags = [flag for flag in NATIVE_FLAGS if flag not in CPU_FLAGS]
    sources = UNITS
    runs: dict[str, Mapping[str, str]] = dict.fromkeys(NAMES, os.environ)
    if target.only_units:
        flags.append("-DONLY_UNITS")
        sources, runs = [path for path in UNITS if path.stem in PRODUCTS], {"units": os.environ}
    if name.endswith("model-16-lanes"):
        runs["units without tiles"] = os.environ | {"DENY_TILES": "1"}
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "checks")
        build = [
            *target.compiler,
            *flags,
            "-Wno-psabi",
            "-pthread",
            "-I",
            NATIVE,
            CHECKS,
            *sources,
            "-o",
            program,
        ]
        if subprocess.run(list(map(str, build))).returncode:
            return row
        if target.needs and not torch.cpu.get_capabilities().get(target.needs):
            return row | {"built": "yes", "result": f"not run: this CPU lacks {target.needs}"}
        failed = [
            n
            for n, env in runs.items()
            if subprocess.run([*target.emulator, program, n], env=env).returncode
        ]
    result = f"FAILED: {', '.join(failed)}" if failed else "right"
    harness.progress(f"{name}: {result}")
    return row | {"built": "yes", "result": result}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args()
    names = [name.strip().lower() for name in arguments.targets] or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"unknown targets: {', '.join(sorted(unknown))}")
    with ThreadPoolExecutor(CORES) as pool:
        rows = list(pool.map(check, names))
    if arguments.json:
        harness.print_json(targets=rows)
    else:
        harness.print_table(rows, {key: (key, "") for key in rows[0]})
    return int(any("FAILED" in row["result"] for row in rows))


if __name__ == "__main__":
    harness.run_script(main)
