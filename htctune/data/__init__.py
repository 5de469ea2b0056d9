"""Files to rows, and rows to tokens."""
