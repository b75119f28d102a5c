"""Between a validated request and the engine: inputs, admission and outputs."""
