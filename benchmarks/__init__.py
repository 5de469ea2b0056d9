"""Measurements for docs/benchmarks.md. Each runs real processes, and should have the machine to itself."""
