"""Saves a job's progress to the store, and fetches it again."""
