"""Exporting a model from a sweep, and applying it: `export`, `evaluate` and `predict`."""
