"""A CUDA GPU that is not there, played by fake CPU tensors."""
