"""Saves the trained model for its user, and verifies what was saved."""
