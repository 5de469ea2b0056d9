"""Finds out about the slot: its time limit, its GPUs and the processes that use them."""
