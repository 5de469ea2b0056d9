"""TokenBudgetTrainer: it splits each step into micro-batches that fit the device."""
