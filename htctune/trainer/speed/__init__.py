"""Makes a step faster without changing what it computes. Nothing else depends on these details."""
