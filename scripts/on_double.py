"""Run another script with the tests' double of CANN in place, where there is no Ascend.

    python scripts/on_double.py scripts/accuracy.py --device ascend --tolerance 1e-4

Huawei's compiler builds the kernels, and the double interprets them. The script's reports say
"hardware", but nothing runs on any, and no time that they show is an NPU's.
"""

import importlib
import runpy
import sys
from pathlib import Path


def main() -> int | str | None:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        return __doc__
    sys.argv = sys.argv[1:]
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    status: int | str | None = 0
    toolkit = importlib.import_module("ascend_double.toolkit")
    with toolkit.installed() as runtime:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as exit:
            status = exit.code
    kernels = {kernel.name for kernel in runtime.kernels}
    print(f"This ran on a test double, which interpreted {len(kernels)} kernels.", file=sys.stderr)
    if missing := toolkit.missing_from_bitcode(runtime.kernels):
        return f"They call functions that Huawei's library lacks: {sorted(missing)}"
    return status


if __name__ == "__main__":
    sys.exit(main())
