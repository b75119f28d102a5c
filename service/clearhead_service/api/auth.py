"""Authenticate requests by API key, and reject cross-site requests and DNS rebinding."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers

from ..errors import ForbiddenError, UnauthorizedError
from ..hosts import ANY, get_host_name, is_loopback, is_private

PUBLIC_PATHS = "/", "/health", "/docs", "/openapi.json"
PUBLIC_PREFIXES = "/explorer/", "/swagger/"
READ_METHODS = "GET", "HEAD"
ANONYMOUS_TENANT = -1  # a caller on a public path of a server that has keys


def hash_key(key: bytes) -> bytes:
    """Hashes have equal lengths, so comparing them takes constant time."""
    return hashlib.sha256(key).digest()


class AccessControl:
    def __init__(
        self, keys: Sequence[str], bind_host: str, allowed_hosts: Sequence[str] = (), cors_origins: Sequence[str] = ()
    ) -> None:
        self.key_hashes = [hash_key(key.encode()) for key in keys]
        self.is_local_only = is_loopback(bind_host)
        self.allowed_hosts, self.cors_origins = allowed_hosts, cors_origins
        self.allowed_suffixes = tuple(host[1:] for host in allowed_hosts if host.startswith(ANY))

    def authorize_request(self, method: str, path: str, headers: Headers) -> int:
        """Return the caller's tenant. Raise ForbiddenError or UnauthorizedError."""
        host, is_public = headers.get("host", "localhost"), path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIXES)
        name = get_host_name(host)
        # DNS rebinding: a site can point its own name at this server, but the browser then still sends that name.
        if not self._is_trusted_host(name) and (
            self.is_local_only or not (is_public or self._is_safe_from_rebinding(method, headers))
        ):
            raise ForbiddenError(
                f"the host name {name[:253]!r} is not allowed: call the server as localhost, or add --allowed-host"
            )
        if method not in READ_METHODS and is_cross_site(headers, host) and not self._has_allowed_origin(headers):
            raise ForbiddenError("pages of other sites may not call this server: add their origin with --cors-origin")
        if not self.key_hashes:
            return 0
        if is_public:
            return ANONYMOUS_TENANT
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key_hash = hash_key(key.strip().encode("latin-1"))
        matches = [hmac.compare_digest(key_hash, known_hash) for known_hash in self.key_hashes]
        if scheme.lower() != "bearer" or not any(matches):
            raise UnauthorizedError("a valid API key is needed: send the header Authorization: Bearer KEY")
        return matches.index(True)

    def _is_trusted_host(self, name: str) -> bool:
        is_listed = name in self.allowed_hosts or name.endswith(self.allowed_suffixes)
        return is_listed or is_loopback(name) or (not self.is_local_only and is_private(name))

    def _has_allowed_origin(self, headers: Headers) -> bool:
        return "origin" in headers and (ANY in self.cors_origins or headers["origin"] in self.cors_origins)

    def _is_safe_from_rebinding(self, method: str, headers: Headers) -> bool:
        """A rebinding page has no key, and its browser adds the page's Origin to each request but a GET or a HEAD."""
        if self.key_hashes:
            return True
        is_non_browser = method not in READ_METHODS and "origin" not in headers
        return not self.allowed_hosts and (is_non_browser or self._has_allowed_origin(headers))


def is_cross_site(headers: Headers, host: str) -> bool:
    if site := headers.get("sec-fetch-site"):  # set by the browser, and unaffected by proxies
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != host
