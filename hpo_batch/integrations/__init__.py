"""Workloads from Lightning and from the transformers Trainer."""
