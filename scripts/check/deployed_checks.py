"""Build deployed models with other toolchains and with sanitizers, and check their answers.

On Debian x86-64: apt install clang g++-aarch64-linux-gnu qemu-user. For musl, put zig on the PATH.
Each toolchain builds MiniLM and a tiny w4 generator. The sanitizers watch the generator over 10,000
calls and 100 opens from four threads, and then damaged weight files and .npy files.
"""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path

import harness
from harness import projects

ARM = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
FUZZ_ROUNDS = 200_000


@dataclass(frozen=True)
class Check:
    compiler: tuple[str, ...]
    options: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()
    sanitizers: str = ""


CHECKS = {
    "aarch64": Check(
        ("aarch64-linux-gnu-g++",), ARM, ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    ),
    "clang": Check(("clang++",)),
    # Clang and libc++ for Arm, as Android's NDK has.
    "musl": Check(
        ("zig", "c++", "-target", "aarch64-linux-musl"),
        (*ARM, "-DNPU_STATIC=ON"),
        ("qemu-aarch64",),
    ),
    "address": Check(("g++",), sanitizers="address,undefined"),
    "thread": Check(("g++",), sanitizers="thread"),
}


def check(name: str, model: str, root: Path) -> harness.Row:
    how = CHECKS[name]
    row: harness.Row = {"check": name, "model": model}
    if missing := [t for t in (how.compiler[0], *how.emulator[:1]) if not shutil.which(t)]:
        return row | {"result": f"not run: no {missing[0]}"}
    options = [
        f"-DCMAKE_CXX_COMPILER={';'.join(how.compiler)}",
        projects.own_cpu_only(),
        *how.options,
    ]
    if how.sanitizers:
        options.append(
            f"-DCMAKE_CXX_FLAGS=-g1 -fsanitize={how.sanitizers} -fno-sanitize-recover=all"
        )
    programs = ["stress"] * (model == projects.TINY) + ["fuzz"] * ("address" in how.sanitizers)
    emulator = [shutil.which(word) or word for word in how.emulator[:1]] + [*how.emulator[1:]]
    folder = projects.export(model, root)
    weights = folder / "project/model.weights"
    try:
        built = projects.build(folder, name, options, *programs)
        row["error"] = projects.error_of(folder, built, *emulator)
        if "stress" in programs:
            counts = (100, 10_000) if how.sanitizers else (8, 80)
            projects.run(*emulator, built / "stress", weights, *counts)
        if "fuzz" in programs:
            inputs = projects.files_in(folder / "inputs")
            harness.progress(projects.run(built / "fuzz", weights, FUZZ_ROUNDS, *inputs).strip())
    except harness.MeasurementError as error:
        harness.progress(str(error))
        return row | {"result": "FAILED"}
    return row | {"result": "right" if row["error"] <= harness.MAX_ERROR else "FAILED"}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the packages, the projects and their builds")
    parser.add_argument(
        "checks", nargs="*", type=str.lower, metavar="CHECK", help=", ".join(CHECKS)
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"unknown checks: {', '.join(sorted(unknown))}")
    rows = []
    for name in arguments.checks or CHECKS:
        for model in (projects.TINY,) if CHECKS[name].sanitizers else (projects.TINY, "minilm"):
            rows.append(check(name, model, arguments.folder.expanduser()))
            harness.progress(str(rows[-1]))
    columns = {key: (key, "") for key in ("check", "model", "result")}
    harness.print_table(rows, columns | {"error": ("error to\nthe package", ".1e")})
    return int(any(row["result"] == "FAILED" for row in rows))


if __name__ == "__main__":
    harness.run_script(main)
