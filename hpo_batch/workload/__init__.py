"""The user's step, its heaviest batches, and how a batch is split."""
