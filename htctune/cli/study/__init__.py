"""Runs a sweep: a grid as one cluster, or a study in stages under DAGMan."""
