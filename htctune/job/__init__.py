"""A process in a slot: signals, the clock, exit codes, ranks, progress and tracking. It needs no Trainer."""
