"""Ranks the runs, and writes their table and their page."""
