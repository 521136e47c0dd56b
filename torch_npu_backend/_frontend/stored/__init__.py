"""Traces as JSON, so that a later process need not run AOTAutograd. No text is ever evaluated."""
