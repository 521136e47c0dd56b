"""How the C++ compiler is asked to build for this CPU."""

import platform
import sys

# No -ffast-math: NaN, inf and -0.0 keep their meaning. Integers wrap, as PyTorch's do.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-pipe",
    "-w",
)
# Generated code rounds after each op as eager does, so that a * b - a * b is 0.
GENERATED_FLAGS = (*FLAGS, "-ffp-contract=off")
NATIVE_FLAGS = (*FLAGS, "-ffp-contract=fast")
CUSTOM_FLAGS = (*FLAGS[:4], "-shared")
# Neither the C++ library nor OpenMP's is needed, and leaving them out halves the time to link.
LINK_FLAGS = (
    ("-shared",)
    if sys.platform == "darwin"
    else ("-shared", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
)
