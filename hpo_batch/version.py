"""The version, where the build and the store's provenance can read it without importing anything."""

__version__ = "0.3.0"
