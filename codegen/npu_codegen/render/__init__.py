"""Source code for a device, a folder per language."""
