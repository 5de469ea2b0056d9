"""Makes any Trainer stop at once and resume exactly, by overriding its private methods."""
