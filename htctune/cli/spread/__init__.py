"""Cuts a corpus into shards, predicts each in a job of its own, and gathers the results."""
