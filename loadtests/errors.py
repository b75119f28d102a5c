"""Errors that invalidate a measurement."""


class LoadTestError(Exception):
    """A server did not start, or did not complete a request as specified."""


class HttpStatusError(LoadTestError):
    def __init__(self, status_code: int, body: str) -> None:
        super().__init__(f"the server returned status {status_code}: {body[:300]}")
        self.status_code = status_code
