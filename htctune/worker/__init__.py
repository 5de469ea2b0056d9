"""The kit's own training: the model, micro-batches and devices."""
