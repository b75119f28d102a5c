"""The service: text in, text and attention out."""
