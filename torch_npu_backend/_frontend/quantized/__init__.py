"""Quantized graphs: our two ops, torchao's as those, and which schemes a graph uses."""
