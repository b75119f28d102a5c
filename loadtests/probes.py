"""Poll a route. Run this in a separate process, so that the load generator does not add to the latencies."""

import time
from typing import Any

import httpx

POLL_INTERVAL_SECONDS = 0.1


def poll_route(url: str, seconds: float, route: str = "/health", body: Any = None) -> list[tuple[float, bool]]:
    """Return (latency in seconds, success) per probe. Each opens a new connection, as a Kubernetes probe does."""
    probes = []
    deadline = time.monotonic() + seconds
    with httpx.Client(base_url=url, headers={"Connection": "close"}, timeout=10, trust_env=False) as http:
        while (start := time.monotonic()) < deadline:
            try:
                succeeded = http.request("GET" if body is None else "POST", route, json=body).is_success
            except httpx.TransportError:
                succeeded = False
            probes.append((time.monotonic() - start, succeeded))
            time.sleep(POLL_INTERVAL_SECONDS)
    return probes
