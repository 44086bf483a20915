"""Patterns as .gitignore has them: for ignore files, and for a sync's `include` and `exclude`."""

from __future__ import annotations

import re
import string
from typing import Callable, Dict, List

#: `include` and `exclude`. With no `include`, all that is not excluded is wanted.
Patterns = Dict[str, List[str]]

_BRACKET = r"\[(?:[!^]|(?![!^]))(?:\[:\w+:\]|\\.|[^\\])(?:\[:\w+:\]|\\.|[^]\\])*\]"
_TOKEN = re.compile(rf"(?<=/)\*\*+/|(?<=/)(\*\*+\Z)|\*+|{_BRACKET}|\\?.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": re.escape(string.punctuation),
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_NOTHING = "(?!)"
#: Not a comment. Spaces at the end count only if they are escaped.
_RULE = re.compile(r"^(?!#)(!?)((?:\\.|[^\\\n])*?) *\r?$", re.MULTILINE)


def matcher(patterns: Patterns | None) -> Callable[[str], bool]:
    """Says whether a file is wanted, given its path from the top of the copy."""

    def any_of(key: str) -> re.Pattern[str]:
        # A pattern that matches a folder covers all within.
        given = (patterns or {}).get(key, [])
        choices = (_regex(each) + ("/" if each.endswith("/") else r"(?:/|\Z)") for each in given)
        return re.compile("|".join(choices) or (_NOTHING if key == "exclude" else ""), re.DOTALL)

    include, exclude = any_of("include"), any_of("exclude")
    return lambda path: bool(include.match(path)) and not exclude.match(path)


class IgnoreFile:
    def __init__(self, text: str) -> None:
        # The last rule that matches decides, so it is tried first.
        rules = [(not negated, pattern) for negated, pattern in _RULE.findall(text) if pattern.strip("/")][
            ::-1
        ]
        self._ignores = [ignores for ignores, _ in rules]
        self._for_files, self._for_folders = (
            re.compile(
                "|".join(
                    f"({_NOTHING if each.endswith('/') and for_files else _regex(each)})" for _, each in rules
                ),
                re.DOTALL,
            )
            for for_files in (True, False)
        )

    def ignores(self, path: str, is_folder: bool) -> bool | None:
        """None if no rule is about this very path."""
        match = (self._for_folders if is_folder else self._for_files).fullmatch(path)
        return self._ignores[match.lastindex - 1] if match and match.lastindex else None


def _regex(pattern: str) -> str:
    """A pattern with a slash inside starts at the top."""
    whole = pattern.rstrip("/")
    rooted = "/" + whole.lstrip("/") if "/" in whole else "/**/" + whole
    return _TOKEN.sub(_translate, rooted)[1:]


def _translate(match: re.Match[str]) -> str:
    token = match[0]
    if match[1]:  # Two stars at the end.
        return ".+"
    if token.startswith("*"):
        return "(?:.*/)?" if token.endswith("/") else "[^/]*"
    if token.startswith("["):
        return _bracket(token) if len(token) > 1 else _NOTHING
    return "[^/]" if token == "?" else re.escape(token[-1])


def _bracket(token: str) -> str:
    negated = token[1] in "!^"
    members = "".join(
        _CLASSES.get(name, "") + re.escape(low) + f"-{re.escape(high)}" * (high > low)
        for name, low, high in _MEMBER.findall(token[1 + negated : -1])
    )
    return f"(?!/)[{'^' * negated}\\0{members}]"
