"""Run a step on fake tensors, and record what it allocates."""
