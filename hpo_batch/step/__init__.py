"""The user's training step: its description, its loop, gradient accumulation, and DDP and FSDP."""
