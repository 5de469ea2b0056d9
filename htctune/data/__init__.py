"""Turns files into rows, and rows into Arrow files of tokens."""
