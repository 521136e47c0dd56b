"""The limits of the NPU's arithmetic in float16."""

from npu_codegen.ir.half import LARGEST_HALF, LARGEST_WHOLE, SMALLEST_NORMAL

HALF_INTEGERS = LARGEST_WHOLE, LARGEST_HALF
LOWEST_EXPONENT = -20  # its exponential is zero
# The NPU multiplies by the reciprocal, and takes one below SMALLEST_NORMAL for zero.
LARGEST_DIVISOR = 1 / SMALLEST_NORMAL
