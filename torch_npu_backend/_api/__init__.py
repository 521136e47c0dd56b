"""The public functions and the tools."""
