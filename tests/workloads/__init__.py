"""The workloads of the tests and the benchmarks. `tests/models.py` has the smallest, and shared parts.

- `cpu`: architectures and kinds of step, each with a budget that a CPU fills in seconds.
- `cuda`: common architectures in parts, so that a plain loop can run them as an oracle.
- `steps`: ordinary steps that are awkward to trace.
- `undescribed`: a study whose objective holds more memory than its workload describes.
- `full_size` and `h100`: what was measured on real GPUs. A change to one outdates its recording.
"""
