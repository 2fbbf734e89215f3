"""The SQL store that nodes share. It imports no torch."""
