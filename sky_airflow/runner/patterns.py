"""Patterns as .gitignore has them: for ignore files, and for a sync's `include` and `exclude`."""

from __future__ import annotations

import os
import re
import string
from typing import Dict, List

#: `include`, `exclude`, and the `glob` of a source. With no `include`, all that is not excluded is wanted.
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


class Matcher:
    """Call it with a file's path from the top of the copy, to learn whether the file is wanted."""

    def __init__(self, patterns: Patterns | None) -> None:
        def any_of(key: str, otherwise: str) -> re.Pattern[str]:
            # A pattern that matches a folder covers all within.
            given = (patterns or {}).get(key, [])
            choices = (_regex(each) + ("/" if each.endswith("/") else r"(?:/|\Z)") for each in given)
            return re.compile("|".join(choices) or otherwise, re.DOTALL)

        self._include, self._glob = any_of("include", ""), any_of("glob", "")
        self._exclude = any_of("exclude", _NOTHING)
        glob = "".join((patterns or {}).get("glob", [])).partition("**")[0]
        self._levels = [re.compile(_regex("/" + part), re.DOTALL) for part in glob.split("/")[1:-1]]
        self._depth = None if "**" in "".join((patterns or {}).get("glob", ["**"])) else len(self._levels)

    def __call__(self, path: str) -> bool:
        return bool(self._include.match(path) and self._glob.match(path)) and not self._exclude.match(path)

    def may_be_in(self, folder: str) -> bool:
        """False spares a walk through a folder, such as a data set, in which nothing can be wanted."""
        parts = folder.split("/")
        if self._depth is not None and len(parts) > self._depth and not self._glob.match(folder + "/"):
            return False
        on_the_way = all(level.fullmatch(part) for level, part in zip(self._levels, parts))
        return on_the_way and not self._exclude.match(folder + "/")


def split_glob(path: str, patterns: Patterns | None, signs: str = "*?[") -> tuple[str, Patterns | None]:
    """The folder above a path's first wildcard, and the patterns with the rest of the path added."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if set(part) & set(signs):
            glob = "/" + "/".join(parts[index:])
            return "".join(name + "/" for name in parts[:index]), {**(patterns or {}), "glob": [glob]}
    return path, patterns


def split_local_glob(path: str, patterns: Patterns | None) -> tuple[str, Patterns | None]:
    """For an absolute path on this machine, where a name that exists is no glob, whatever signs it has."""
    top = path
    while not os.path.lexists(top):
        top = os.path.dirname(top)
    rest, patterns = split_glob(path[len(top) :], patterns)
    return top + rest, patterns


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
