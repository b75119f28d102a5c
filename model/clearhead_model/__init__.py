"""The model: tensors only. No asyncio, no HTTP, no text."""
