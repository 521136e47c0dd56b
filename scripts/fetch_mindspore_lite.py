"""Fetch Huawei's CPU runtime for `.ms` files into a folder, for MINDSPORE_LITE_HOME to name.

It is a part of the mindspore-lite wheel (Apache 2.0), for x86-64 Linux. Nothing is installed.
"""

import argparse
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SHA256 = "199cd0605cc985b88eddb273db9dfe9000a585ba10ca2292b6b36ebfff07b3ec"
REQUIREMENT = f"mindspore-lite==2.0.0 --hash=sha256:{SHA256}"
# The wheel is for Python 3.7, but these libraries don't use Python.
TAGS = ("--python-version=3.7", "--platform=manylinux1_x86_64", "--only-binary=:all:")
LIBRARIES = ("mindspore_converter", "mindspore_core", "mindspore_glog", "mslite_conv", "opencv")
WANTED = ("include/", *(f"lib/lib{name}" for name in LIBRARIES))


def fetch(folder: Path) -> None:
    """`folder` appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        (requirements := Path(temporary, "requirements.txt")).write_text(REQUIREMENT)
        download = ["download", "--no-deps", *TAGS, "-r", str(requirements), "-d", temporary]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True, stdout=sys.stderr)
        with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
            names = [n for n in wheel.namelist() if n.partition("/")[2].startswith(WANTED)]
            wheel.extractall(temporary, names)
        Path(temporary, "mindspore_lite").rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty one")
    folder = parser.parse_args().folder.expanduser().absolute()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("error: the runtime is only for x86-64 Linux. Exporting works without it")
    try:
        if not (folder / "lib/libmindspore_converter.so").is_file():
            if folder.exists() and any(folder.iterdir()):
                sys.exit(f"error: {folder} holds other files")
            fetch(folder)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: can't fetch the runtime: {error}")
    print(folder)


if __name__ == "__main__":
    main()
