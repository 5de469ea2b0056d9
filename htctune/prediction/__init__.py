"""Puts a delivered model to work: on a test file after training, and on a corpus in predict.py."""
