"""Host names and origins, in the form in which a browser sends them."""

import ipaddress
import re
from urllib.parse import urlsplit

ANY = "*"
DEFAULT_PORTS = {"http": 80, "https": 443}
HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
PRIVATE_SUFFIXES = ".local", ".internal", ".svc", ".lan", ".home.arpa"  # no one can register a name under these


def parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = parse_address(name)
    return address.is_loopback if address else name.lower().rstrip(".").rpartition(".")[2] == "localhost"


def is_private(name: str) -> bool:
    """Return whether `name` is independent of the public DNS, so that no site can serve a page under it."""
    return bool(parse_address(name)) or "." not in name or name.endswith(PRIVATE_SUFFIXES)


def get_host_name(host_header: str) -> str:
    name = host_header if host_header.endswith("]") else host_header.rpartition(":")[0] or host_header
    return name.lower().removesuffix(".")


def split_url(url: str) -> tuple[str, str, int | None]:
    """Return the scheme, the host name in ASCII and the port. Raises ValueError if `url` has any other part."""
    parts = urlsplit(url)
    name = (parts.hostname or "").encode("idna").decode()
    if ":" in name:
        name = f"[{ipaddress.IPv6Address(name)}]"
    elif not HOST_NAME.fullmatch(name.removesuffix(".")):
        raise ValueError(url)
    if parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError(url)
    return parts.scheme, name, parts.port


def normalize_origin(text: str) -> str:
    if text == ANY:
        return text
    try:
        scheme, name, port = split_url(text)
    except ValueError:
        scheme = ""
    if not scheme:
        raise ValueError(f"{text!r} is not an origin: give scheme://host[:port], such as http://localhost:3000, or *")
    return f"{scheme}://{name}" + ("" if port in (None, DEFAULT_PORTS.get(scheme)) else f":{port}")


def normalize_allowed_host(text: str) -> str:
    """Return a name, or a pattern that starts with *. A scheme and a port are ignored."""
    if text == ANY:
        return text
    host = text.rpartition("://")[2]
    wildcard, domain = ("*.", host.partition(".")[2]) if host.startswith("*.") else ("", host)
    try:
        _, name, _ = split_url(f"//[{domain}]" if domain.count(":") > 1 and "[" not in domain else f"//{domain}")
    except ValueError:
        raise ValueError(f"{text!r} is not a host name: give one such as llm.example.com, *.example.com or *") from None
    return wildcard + name.removesuffix(".")
