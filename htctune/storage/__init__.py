"""What a run keeps on disk: archives, the claim, the store of checkpoints, and the record."""
