"""How the C++ compiler is asked to build for this CPU."""

import platform
import sys

_MACHINE = platform.machine().lower()
CPU_FLAGS = (
    "-mcpu=native" if _MACHINE in ("arm64", "aarch64") else "-march=native",
    # For Intel's processors, compilers would give loops half of AVX-512's width.
    *(["-mprefer-vector-width=512"] if _MACHINE == "x86_64" else []),
)
_BUILD_FLAGS = ("-std=c++17", *CPU_FLAGS, "-fPIC")
# No -ffast-math: NaN, inf and -0.0 keep their meaning. Integers wrap, as PyTorch's do.
PORTABLE_FLAGS = (
    "-O2",
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-w",
)
FLAGS = (*_BUILD_FLAGS, *PORTABLE_FLAGS, "-fvisibility=hidden", "-pipe")
# Generated code rounds after each op as eager does, so that a * b - a * b is 0.
GENERATED_FLAGS = (*FLAGS, "-ffp-contract=off")
NATIVE_FLAGS = (*FLAGS, "-ffp-contract=fast")
CUSTOM_FLAGS = (*_BUILD_FLAGS, "-O2", "-shared")
# Neither the C++ library nor OpenMP's is needed, and leaving them out halves the time to link.
LINK_FLAGS = (
    ("-shared",)
    if sys.platform == "darwin"
    else ("-shared", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
)
