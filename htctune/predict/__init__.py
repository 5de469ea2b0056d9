"""Runs a delivered model over a test set or a corpus."""
