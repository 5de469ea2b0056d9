"""The kit's version, which pyproject.toml repeats. A job gets only the package, and records this."""

VERSION = "0.2.0"
