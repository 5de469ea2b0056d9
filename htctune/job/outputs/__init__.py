"""Fills results/RUN: the model, its model card, the logs, and the files that a script has written."""
