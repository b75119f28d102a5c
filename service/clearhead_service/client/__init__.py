"""The Python API that the `clearhead` package exports. Only `local` imports torch.

`async_client.AsyncMethods` implements each method once, over a `transport.Transport`: `http` or `local`.
`sync_client.SyncMethods` runs those methods on an `event_loop.EventLoopThread`.
"""
