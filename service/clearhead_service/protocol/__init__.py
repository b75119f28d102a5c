"""The request and response models of the HTTP API. Imports no torch."""
