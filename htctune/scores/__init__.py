"""Scores predictions against the right answers, each metric with an interval."""
