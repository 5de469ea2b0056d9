"""Talks to HTCondor and to the image registry, and reads train.sub."""
