"""From PyTorch's graphs to ours: capture, placement, partitioning and lowering."""
