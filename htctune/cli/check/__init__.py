"""Finds, before the wait, what would make a job fail after it."""
