"""The layer loop and the supported architectures."""
