"""What Huawei's NPU can do."""

from npu_codegen.targets.target import Target

TARGET = Target(
    fixed_sizes=True,
    bakes_weights=True,
    inference_only=True,
    few_regions=True,
    needs_trial=True,
    finds_overflow=True,
    options=frozenset({"soc", "streams", "check_overflow"}),
)
