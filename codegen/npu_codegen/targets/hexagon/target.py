"""What Qualcomm's NPU can do."""

from npu_codegen.ir.dtypes import DType
from npu_codegen.targets.target import Target

TARGET = Target(
    float_type=DType.f16,
    schemes=("w8a8", "w8a16"),
    fixed_sizes=True,
    bakes_weights=True,
    inference_only=True,
    few_regions=True,
    needs_trial=True,
    finds_overflow=True,
    options=frozenset({"soc", "power", "priority", "op_packages", "tune", "check_overflow"}),
)
