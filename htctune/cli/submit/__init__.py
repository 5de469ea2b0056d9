"""Turns a command line into a request, and a request into a job in the queue."""
