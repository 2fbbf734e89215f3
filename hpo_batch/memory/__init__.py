"""Models of memory use, in pure Python."""
