"""Trace, predict, confirm, remember."""
