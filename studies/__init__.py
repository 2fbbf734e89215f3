"""Example studies. Run one as `python -m studies.NAME`."""
