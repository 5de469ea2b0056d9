"""Reads flags as train.py does."""

from htctune.settings import flags
from htctune.tasks import TASKS


def read_settings(words):
    return flags.read_settings(words, TASKS)
