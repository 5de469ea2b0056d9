"""Reads the rows that a model is to predict: a test set, or the input of predict.py."""
