"""The two intermediate forms: the tensor Graph, and the kernels that it is lowered to."""
