"""Execute a scheduled step: the forward pass, then sampling, scoring and attention capture."""
