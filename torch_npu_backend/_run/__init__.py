"""Reads, writes and runs packages. It needs no compiler."""
