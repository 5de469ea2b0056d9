"""Finds, loads, adapts and quantizes a model."""
