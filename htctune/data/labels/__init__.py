"""Collects the labels of the training data, and checks those of other data against them."""
