"""Compares predictions with the true labels, for validation and for the test alike."""
