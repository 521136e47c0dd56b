"""From ATen graphs to built and tried programs."""
