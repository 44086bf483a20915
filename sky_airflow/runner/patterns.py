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
        rules = [(negated, pattern) for negated, pattern in _RULE.findall(text) if pattern.strip("/")]
        self._rules = [
            (re.compile(_regex(pattern), re.DOTALL), pattern.endswith("/"), not negated)
            for negated, pattern in rules
        ]
        # Most paths match no rule, which one look at their last part shows.
        endings = (_regex("/" + _last_part(pattern)) for _, pattern in rules)
        self._any_ending = re.compile("|".join(endings), re.DOTALL)

    def ignores(self, path: str, is_folder: bool) -> bool | None:
        """The last rule that matches decides. None if no rule is about this very path."""
        if self._any_ending.fullmatch(path.rpartition("/")[2]):
            for regex, folders_only, ignores in reversed(self._rules):
                if (is_folder or not folders_only) and regex.fullmatch(path):
                    return ignores
        return None


def _last_part(pattern: str) -> str:
    """A bracket may hold a slash that parts nothing."""
    return "*" if re.search(r"\[[^]]*/", pattern) else pattern.rstrip("/").rpartition("/")[2]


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
