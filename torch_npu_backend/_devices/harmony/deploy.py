"""`harmony`'s part of a deployed project: the `.ms` files, the driver, and the tables it reads."""

import hashlib
import math
import zlib
from collections.abc import Sequence

from npu_codegen.formats.cpp import Tables, braces, float_literal, string_literal
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._base.options import Options
from torch_npu_backend._devices.contract import Deployment
from torch_npu_backend._devices.harmony.runtime import MODEL, NATIVE
from torch_npu_backend._devices.rows import rows_table

LEVELS = ("default", "low", "normal", "high")  # as NNRt numbers them
NOTES = """## HarmonyOS

Configure with `-DCMAKE_TOOLCHAIN_FILE=$OHOS_NDK/build/cmake/ohos.toolchain.cmake`. Ship the
`.ms` files in `harmony/`, below the weight file's folder. The interface's `fallbacks` says if the
CPU ran them, and why. No Kirin chip has run this code.
"""


def deployment(programs: Sequence[Artifact], options: Options) -> Deployment:
    names, tables, rows = ("device.cmake", "driver.cpp", "lite.h"), Tables(), []
    files: dict[str, Data] = {name: (NATIVE / name).read_bytes() for name in names}
    for number, program in enumerate(programs):
        manifest, model = program.manifest, program.files[MODEL]
        files[f"program{number}.ms"] = model
        cache = f"/harmony-{hashlib.sha256(model).hexdigest()[:32]}"
        texts = f"/harmony/program{number}", cache, str(zlib.crc32(model))
        counts = [math.prod(shape) for _, shape in manifest["ports"]]
        lists = manifest["read"], counts, manifest["updates"], rows_table(manifest)
        checks = []
        for check in manifest["watch"]:
            at = (" ({op} at {source})".format(**manifest["origins"][n]) for n in check["origins"])
            ends = (float_literal(check[name]) for name in ("low", "high", "floor"))
            reason = string_literal(check["reason"] + "".join(at))
            columns = check["node"], check["status"], *ends, check["zero_passes"], reason
            checks.append(braces(*columns))
        fields = *map(string_literal, texts), *(tables.add("i64", each) for each in lists)
        rows.append(braces(*fields, tables.add("Check", checks)))
    band = f"HIAI_BANDMODE_{options.bandwidth.upper()}".replace("DEFAULT", "UNSET")
    levels = map(LEVELS.index, (options.power, options.priority))
    lines = f"const List<Program> kPrograms = {tables.add('Program', rows)};\n"
    lines += f"const Settings kSettings = {braces('nullptr', 1, *levels, string_literal(band))};\n"
    return Deployment(files | {"programs.inc": f"{tables.source()}\n{lines}".encode()}, notes=NOTES)
