"""A working folder as git sees it."""

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from sky_airflow.runner.manifest import Manifest, digest, scan
from sky_airflow.runner.mirror import key_of
from sky_airflow.runner.patterns import IgnoreFile
from sky_airflow.runner.wire import Refusal
from sky_airflow.spec.errors import InputError

MAX_BYTES = 20 << 30

_GIT_FILES_WITH_URLS = re.compile(r"(^|/)\.git/(modules/.+/)?(config(\.worktree)?|FETCH_HEAD|logs/.+)$")
_GIT_CREDENTIAL_STORE = re.compile(r"(^|/)\.git/(modules/.+/)?[^/]*credential[^/]*$")
_URL_LOGIN = re.compile(r"(?i)(https?://)[^/\s]*@")
_CREDENTIAL_SETTINGS = re.compile(
    r"(?im)^[ \t]*(extraheader|password|token|smtppass)[ \t]*=.*\n?"
    r"|^[ \t]*\[credential\b.*\n?(?:(?![ \t]*\[).*\n?)*"
)


@dataclass
class Workdir:
    manifest: Manifest = field(default_factory=dict)
    #: What was left out, by the ignore file or other reason responsible.
    left_out: dict[str, list[str]] = field(default_factory=dict)

    #: What its repository has checked out, if it is in one.
    commit: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    #: The keys of what a setup script could depend on. Every git command changes .git.
    outside_git: set[str] = field(default_factory=set)

    @property
    def digest(self) -> str:
        return digest("".join(sorted(self.outside_git)).encode())


def read(folder: Path) -> Workdir:
    if not folder.is_dir():
        raise InputError(
            f"The workdir {folder} is not a folder on {os.uname().nodename}. "
            "A relative path starts at the DAG file's folder."
        )
    workdir, rules, size = Workdir(), _Rules(folder.resolve()), 0

    def wanted(path: str, is_folder: bool) -> bool:
        nonlocal size
        reason = rules.reason_to_skip(path, is_folder)
        if reason:
            workdir.left_out.setdefault(reason, []).append(path + "/" * is_folder)
        elif not is_folder:
            # Counted before a file is read, so that a forgotten data set is soon refused.
            size += os.lstat(f"{folder}/{path}").st_size
            if size > MAX_BYTES:
                raise Refusal(
                    f"{folder} holds over {MAX_BYTES >> 30} GiB, with {path}. "
                    "List data in .gitignore or .skyignore, and send it with StorageSyncOperator."
                )
        return not reason

    try:
        workdir.manifest = scan(str(folder), wanted, follow=False)
    except (Refusal, PermissionError) as error:
        raise InputError(f"The workdir cannot be sent: {error}") from None
    for path, entry in workdir.manifest.items():
        if entry[0] == "file" and ".git/" in path and _GIT_FILES_WITH_URLS.search(path):
            text = os.fsdecode((folder / path).read_bytes())
            clean = _CREDENTIAL_SETTINGS.sub("", _URL_LOGIN.sub(r"\1", text))
            if clean != text:
                workdir.manifest[path] = ["text", entry[1], clean]
    workdir.commit = "".join(_git(folder, "rev-parse", "-q", "--verify", "HEAD")).strip() or None
    workdir.keys = {path: key_of(path, entry) for path, entry in workdir.manifest.items()}
    workdir.outside_git = {key for path, key in workdir.keys.items() if "/.git/" not in f"/{path}/"}
    return workdir


_Layer = tuple[str, IgnoreFile, str]  # The folder that its patterns start at, the patterns, their file.


class _Rules:
    """Decides on each path, parents before children. Paths inside start at the repository's top."""

    def __init__(self, root: Path) -> None:
        self._skyignore = (root / ".skyignore").is_file()
        self._layers: dict[str, list[_Layer]] = {}
        self._tracked: set[str] = set()
        self._ignored_folders: dict[str, str] = {}
        repositories = (
            [] if self._skyignore else [up for up in (root, *root.parents) if (up / ".git").exists()]
        )
        for top in [*repositories[:1], root]:
            self._top, self._prefix = top, "".join(f"{part}/" for part in root.relative_to(top).parts)
            self._layers.clear()
            # A folder that its repository ignores, such as one inside a virtualenv, stands alone.
            above = [self._prefix[: match.end()] for match in re.finditer("/", self._prefix)]
            if not any(self._matching_file(folder[:-1], is_folder=True) for folder in above):
                break

    def reason_to_skip(self, path: str, is_folder: bool) -> str | None:
        if path == ".git" and not is_folder:
            return "being a pointer to a repository elsewhere"
        if "/.git/" in f"/{path}/":
            if _GIT_CREDENTIAL_STORE.search(path):
                return "holding git credentials"
            # Only a rule that names .git itself applies; *.pack or logs/ would damage it.
            if not (self._skyignore and os.path.basename(path) == ".git"):
                return None
        path = self._prefix + path
        reason = self._ignored_folders.get(os.path.dirname(path)) or self._matching_file(path, is_folder)
        if reason and path in self._tracked:
            self._ignored_folders[path] = reason
            return None
        return reason

    def _matching_file(self, path: str, is_folder: bool) -> str | None:
        for base, patterns, name in reversed(self._layers_of(os.path.dirname(path))):
            verdict = patterns.ignores(path[len(base) :], is_folder)
            if verdict is not None:
                return name if verdict else None
        return None

    def _layers_of(self, folder: str) -> list[_Layer]:
        if folder not in self._layers:
            base = folder and f"{folder}/"
            layers = list(self._layers_of(os.path.dirname(folder))) if folder else []
            names = [] if folder else [".skyignore"]
            if not self._skyignore:
                names = [".git/info/exclude", ".gitignore"]
                if (self._top / base / ".git").exists():
                    layers = []
                    self._note_tracked(base)
            for name in names:
                if (file := self._top / base / name).is_file():
                    text = file.read_text("utf-8-sig", "surrogateescape")
                    layers.append((base, IgnoreFile(text), base + name))
            self._layers[folder] = layers
        return self._layers[folder]

    def _note_tracked(self, base: str) -> None:
        """Git keeps a tracked file even if a rule matches it."""
        for name in _git(self._top / base, "ls-files", "-zci", "--exclude-standard"):
            path = Path(base + name)
            self._tracked.update(map(str, (path, *path.parents)))


def _git(folder: Path, *arguments: str) -> list[str]:
    """Its output, split at NULs. Empty where there is no git or no repository."""
    command = ["git", "-c", "safe.directory=*", "-c", "core.fsmonitor=", *arguments]
    with contextlib.suppress(FileNotFoundError):
        return list(
            filter(
                None, os.fsdecode(subprocess.run(command, cwd=folder, capture_output=True).stdout).split("\0")
            )
        )
    return []
