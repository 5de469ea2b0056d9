"""What runs in the slot: resuming, hardware, batching and tracking."""
