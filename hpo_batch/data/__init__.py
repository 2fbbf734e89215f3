"""The user's data: loaders, samplers, and the heaviest batches that they can make."""
