"""The values of `format`, in JSON Schema, pydantic and zod, and how each is enforced."""

import ipaddress
import logging
import re
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)

# llguidance enforces these while decoding.
GUIDED_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uri")
# These are checked at the end. Each function raises if the string is invalid.
CHECKED_FORMATS: dict[str, Callable[[str], object]] = {
    "regex": re.compile,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "ipvanynetwork": ipaddress.ip_network,
    "ipv6interface": ipaddress.IPv6Interface,
    "ipvanyinterface": ipaddress.ip_interface,
}
_ANY_STRING = ("binary", "password", "path", "file-path", "directory-path")
# Each key is replaced by a stricter format, whose strings are all valid for the key too.
_NARROWED = {"iri": "uri", "idn-email": "email", "name-email": "email", "idn-hostname": "hostname"}

_HEX = "[0-9a-fA-F]"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
# llguidance's own date and time formats allow February 29 in any year, and second 60 in any minute.
_DATE = (
    f"({_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
)
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4_NET = rf"({_OCTET}\.){{3}}{_OCTET}(/(3[0-2]|[12]?[0-9]))?"
_IPV6_NET = f"({_HEX}{{0,4}}:){{2,7}}{_HEX}{{0,4}}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_POINTER = "(/([^/~]|~[01])*)*"
_URI_CHARACTERS = f"([-A-Za-z0-9._~!$&'()*+,;=/?]|%{_HEX}{{2}})*"


def _base64(digit: str) -> str:
    # The bits that pad the last digit are zero.
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
    **dict.fromkeys(["base64", "byte"], _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    **dict.fromkeys(["ipv4network", "ipv4interface"], _IPV4_NET),
    **dict.fromkeys(["ipv6network", "ipv6interface"], _IPV6_NET),
    **dict.fromkeys(["ipvanynetwork", "ipvanyinterface"], f"{_IPV4_NET}|{_IPV6_NET}"),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
}
_UNIONS = {
    "ipvanyaddress": [{"format": "ipv4"}, {"format": "ipv6"}],
    **{
        name: [{"format": "uri"}, {"pattern": f"^{_URI_CHARACTERS}(#{_URI_CHARACTERS})?$"}]
        for name in ("uri-reference", "iri-reference")
    },
}


def expand_format(node: dict[str, Any]) -> None:
    """Replace `format` with equivalent keywords, in place. It stays if it is in `GUIDED_FORMATS` or
    `CHECKED_FORMATS`."""
    if (name := node.pop("format", None)) is None or "string" not in node.get("type", "string"):
        return
    name = _NARROWED.get(name, name)
    if name in GUIDED_FORMATS or name in CHECKED_FORMATS:
        node["format"] = name
    if name in _UNIONS:
        node.setdefault("allOf", []).append({"anyOf": _UNIONS[name]})
    elif name in _PATTERNS and "pattern" in node:
        node.setdefault("allOf", []).append({"pattern": f"^({_PATTERNS[name]})$"})
    elif name in _PATTERNS:
        node["pattern"] = f"^({_PATTERNS[name]})$"
    elif name not in _ANY_STRING and node.keys().isdisjoint(("format", "pattern", "allOf")):
        logger.warning("The format %r is unknown, and allows any string: add a pattern", name)
