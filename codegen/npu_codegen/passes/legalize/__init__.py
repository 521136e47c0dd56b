"""Rewrites that turn the ops which a device lacks into those that it has."""
