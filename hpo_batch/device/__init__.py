"""All that differs between the CPU and a CUDA GPU."""
