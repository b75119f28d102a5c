"""Patterns that replace the formats and the common look-around patterns that llguidance does not enforce."""

BUILTIN_FORMATS = frozenset({"duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"})  # llguidance's own
UNCONSTRAINED_FORMATS = frozenset({"binary", "directory-path", "file-path", "password", "path"})

# Each value of the second format is also a value of the first.
FORMAT_SUBSETS = {"idn-email": "email", "idn-hostname": "hostname", "iri": "uri", "url": "uri"}

# llguidance's dates and times include the year 0, February 29 of any year, and second 60 of any minute.
YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
MULTIPLE_OF_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"  # 04 to 96
MONTH_AND_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = rf"(?:{YEAR}-{MONTH_AND_DAY}|(?:\d\d{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)-02-29)"
HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
TIME = rf"{HOUR_AND_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{HOUR_AND_MINUTE})"
HEX, BASE64, BASE64_URL = "[0-9a-fA-F]", "[A-Za-z0-9+/]", "[A-Za-z0-9_-]"


def build_base64_pattern(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def build_uuid_pattern(version: str) -> str:
    return f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}"


FORMAT_PATTERNS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "base64": build_base64_pattern(BASE64),
    "byte": build_base64_pattern(BASE64),
    "base64url": build_base64_pattern(BASE64_URL),
    "json-pointer": "(?:/(?:[^/~]|~[01])*)*",
    "fraction": r"-?(?:0|[1-9]\d*)(?:/[1-9]\d*)?",
    **{f"uuid{version}": build_uuid_pattern(version) for version in "1345678"},
}
# Formats of the JSON Schema specification, which a `pattern` beside them does not define.
UNSUPPORTED_FORMATS = frozenset({"iri-reference", "relative-json-pointer", "uri-reference", "uri-template"})

# Patterns with look-around that zod and pydantic generate, each with a pattern for a subset of its matches.
LOOKAROUND_SUBSETS = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?\d+(?:\.\d+)?$",  # Decimal
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^[\w+-]+(?:\.[\w+-]+)*@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        r"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:CLOCK)?|CLOCK)$".replace(
            "CLOCK", r"T(?:\d+H(?:\d+M)?(?:\d+S)?|\d+M(?:\d+S)?|\d+S)"
        )
    ),
}


def convert_format(name: str, has_pattern: bool) -> dict[str, object]:
    """Return keywords that llguidance enforces and that imply the format `name`."""
    name = FORMAT_SUBSETS.get(name, name)
    if name in BUILTIN_FORMATS:
        return {"format": name}
    if name in FORMAT_PATTERNS:
        return {"pattern": f"^{FORMAT_PATTERNS[name]}$"}
    if name == "ipvanyaddress":
        return {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}
    # zod labels its patterns with formats of its own, such as "starts_with" and "nanoid".
    if name in UNCONSTRAINED_FORMATS or (has_pattern and name not in UNSUPPORTED_FORMATS):
        return {}
    raise ValueError(f"Unknown format: {name}; replace it with a pattern")
