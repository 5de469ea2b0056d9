"""Declares the settings of a run, and reads them from flags and recipes."""

from htctune.settings.declarations import JobSettings, Settings

__all__ = ["JobSettings", "Settings"]
