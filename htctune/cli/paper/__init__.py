"""Computes numbers for a paper from files of predictions: paired comparisons and corrected proportions."""
