"""Load a local or hub checkpoint into one canonical tensor layout."""
