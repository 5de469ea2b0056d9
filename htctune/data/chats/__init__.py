"""Reads conversations, and renders them with a model's chat template."""
