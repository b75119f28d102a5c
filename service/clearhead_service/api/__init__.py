"""The HTTP server: middleware, routes and encoding, on top of `AsyncLLM`."""
