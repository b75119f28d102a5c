"""Each route parses a request, calls `AsyncLLM` and formats the result."""
