"""OpenAI's routes. They format the same `CompletionOutput`s as /generate."""
