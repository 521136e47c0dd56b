"""Rewrites of a Graph, and its lowering to fused kernels."""
