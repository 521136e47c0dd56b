"""What float16 holds."""

LARGEST_HALF = 65504
LARGEST_WHOLE = 2048  # up to here it holds every integer
SMALLEST_NORMAL = 2.0**-14
SMALLEST_HALF = 2.0**-24
# Subnormal numbers are SMALLEST_HALF apart, so below this a value is rounded by more than 0.4%.
FAINT = 2.0**-17
