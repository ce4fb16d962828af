"""Translates GBNF, the grammars of llama.cpp and vLLM, into llguidance's Lark.

A rule that reaches no recursion becomes a terminal, which llguidance matches as one regular
expression. That is much faster than parsing, and makes a grammar without recursion exact.
llguidance's own converter misreads \\u escapes and a `|` that starts a line, and never makes the
root a terminal.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxmind.validation import brief

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
      | (?P<definition>[\w-]++\s*+::=)
      | (?P<name>[\w-]+)
      | (?P<literal>"(?:[^"\\]|\\.)*+")
      | (?P<set>\[(?:[^\]\\]|\\.)*+\])
      | (?P<any>\.)
      | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
      | (?P<mark>[()|])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}


class _Token(NamedTuple):
    kind: str
    text: str


def gbnf_to_lark(source: str) -> str:
    rules = _read_rules(source)
    terminals = _rules_without_recursion(rules)
    names = {}
    for index, name in enumerate(rules):
        plain = f"r{index}_{re.sub('[^a-z0-9]', '_', name.lower())}"
        names[name] = plain.upper() if name in terminals else plain
    lines = [f"{names[name]}: {' '.join(_body(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(source: str) -> dict[str, list[_Token]]:
    rules: dict[str, list[_Token]] = {}
    body, position = None, 0
    while position < len(source):
        match = _TOKEN.match(source, position)
        if not match or (body is None and match.lastgroup not in ("space", "definition")):
            line = source.count("\n", 0, position) + 1
            raise ValueError(f"line {line} is not GBNF from {brief(source[position:][:20])} on")
        kind, position = str(match.lastgroup), match.end()
        if kind == "definition":
            if (name := match[0].removesuffix("::=").rstrip()) in rules:
                raise ValueError(f"the rule {brief(name)} is defined twice")
            body = rules[name] = []
        elif kind != "space" and body is not None:
            body.append(_Token(kind, match[0]))
    if "root" not in rules:
        raise ValueError("a GBNF grammar needs a rule named root")
    return rules


def _rules_without_recursion(rules: dict[str, list[_Token]]) -> set[str]:
    pending = {name: {t.text for t in body if t.kind == "name"} for name, body in rules.items()}
    users = defaultdict(list)
    for name, used in pending.items():
        for other in used:
            if other not in rules:
                raise ValueError(f"the rule {brief(other)} is not defined")
            users[other].append(name)
    found = [name for name, used in pending.items() if not used]
    for name in found:  # The list grows meanwhile.
        for user in users[name]:
            pending[user].remove(name)
            if not pending[user]:
                found.append(user)
    return set(found)


def _body(tokens: list[_Token], names: dict[str, str]) -> Iterator[str]:
    is_empty = True  # Whether the present alternative has nothing in it yet.
    for kind, text in [*tokens, _Token("end", "")]:
        if is_empty and text in ("|", ")", ""):
            yield '""'
        is_empty = text in ("|", "(")
        if kind == "name":
            yield names[text]
        elif kind == "literal":
            characters = map(_unescape, _CHARACTER.findall(text[1:-1]))
            yield json.dumps("".join(characters), ensure_ascii=False).replace("\x7f", r"\u007f")
        elif kind == "set":
            yield _character_set(text[1:-1])
        elif kind == "any":
            yield "/(?s:.)/"
        else:
            yield "".join(text.split())


def _character_set(inside: str) -> str:
    """Every character is written by its number, since more of them are special in a regex."""
    written = _CHARACTER.findall(inside.removeprefix("^"))
    parts = ["^"] if inside.startswith("^") else []
    for index, character in enumerate(written):
        if character == "-" and 0 < index < len(written) - 1 and "-" not in parts[-2:]:
            parts.append("-")
        elif character in (r"\d", r"\s", r"\w", r"\D", r"\S", r"\W"):
            raise ValueError(f"GBNF has no {character}: list the characters, as in [0-9]")
        else:
            parts.append(rf"\x{{{ord(_unescape(character)):x}}}")
    return f"/[{''.join(parts)}]/"


def _unescape(written: str) -> str:
    if len(written) > 2:
        if (code := int(written[2:], 16)) > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
            raise ValueError(f"{written} is not a Unicode character")
        return chr(code)
    if len(written) == 2 and written[1].isalnum():
        if written[1] not in _CONTROLS:
            raise ValueError(f"GBNF has no escape {written}")
        return _CONTROLS[written[1]]
    return written[-1]
