"""Build the hand-written kernels for other compilers and vector units, and check their results.

On Debian x86-64: apt install clang g++-aarch64-linux-gnu qemu-user
"""

import argparse
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

import harness
from npu_codegen.targets.host.task_code import NATIVE
from torch_npu_backend._devices.host.flags import CPU_FLAGS, NATIVE_FLAGS
from torch_npu_backend._devices.toolchain import CORES

CHECKS = Path(__file__).parents[1] / "tests/codegen/native/checks.cpp"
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


@dataclass(frozen=True)
class Target:
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    needs: str | None = None  # a capability of this CPU, to run it


X86 = {
    "sse": (("-march=x86-64-v2",), "sse4_2"),
    "avx2": (("-march=x86-64-v3",), "avx2"),
    "16-lanes": (("-march=x86-64-v3", "-DNPU_LANES=16"), "avx2"),
    "avx512": (("-march=x86-64-v4",), "avx512_bw"),
    "avx512-vnni": (("-march=x86-64-v4", "-mavx512vnni"), "avx512_vnni"),
}
TARGETS = {
    **{
        f"{compiler}-{name}": Target((compiler, *flags), needs=needs)
        for compiler in ("g++", "clang++")
        for name, (flags, needs) in X86.items()
    },
    "g++-neon": Target(("aarch64-linux-gnu-g++", "-static"), ("qemu-aarch64",)),
    "clang++-neon": Target(("clang++", "--target=aarch64-linux-gnu", "-static"), ("qemu-aarch64",)),
}


def check(name: str) -> harness.Row:
    target = TARGETS[name]
    row = {"target": name, "built": "no", "result": "FAILED"}
    if missing := [t for t in (target.compiler[0], *target.emulator) if not shutil.which(t)]:
        return row | {"result": f"not run: no {missing[0]}"}
    flags = [flag for flag in NATIVE_FLAGS if flag not in CPU_FLAGS]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "checks")
        build = [*target.compiler, *flags, "-pthread", "-I", NATIVE, CHECKS, *UNITS, "-o", program]
        if subprocess.run(list(map(str, build))).returncode:
            return row
        if target.needs and not torch.cpu.get_capabilities().get(target.needs):
            return row | {"built": "yes", "result": f"not run: this CPU lacks {target.needs}"}
        failed = [n for n in NAMES if subprocess.run([*target.emulator, program, n]).returncode]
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
