"""Kinds of value that both traced graphs and stored plans hold."""

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def copy_of_constant(tensor: torch.Tensor) -> torch.Tensor:
    """The target of a node that hands the caller a result which was computed once."""
    return tensor.clone()
