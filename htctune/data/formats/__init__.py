"""Reads and writes each kind of data file."""
