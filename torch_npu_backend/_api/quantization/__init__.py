"""`npu.quantize`: from a float model to a copy whose layers hold integers."""
