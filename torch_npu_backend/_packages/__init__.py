"""Offline packages: a model's programs, weights and calling convention, as a file to ship."""
