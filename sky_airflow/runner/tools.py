"""Programs that a script calls and the node lacks. Nothing here needs root."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Callable, Iterator

from . import files
from .log import say
from .node import NodeFolder
from .wire import Refusal

_PYTHONS = ("pip", "python")


def missing(node: NodeFolder, wanted: list[str], env: dict[str, str]) -> list[str]:
    """Those of the `wanted` tools that a shell with this environment would not find."""

    def is_missing(name: str) -> bool:
        absent = f"BASH_FUNC_{name}%%" not in env and not shutil.which(name, path=env.get("PATH"))
        if name not in _PYTHONS:
            return absent
        if (
            not node.record["dedicated"]
            or "conda" in wanted
            or env.get("VIRTUAL_ENV")
            or env.get("CONDA_PREFIX")
        ):
            return False
        # The system's pip refuses to install, or on `local` would change Airflow's own host.
        return name == "pip" or absent

    return list(filter(is_missing, wanted))


def install_rclone(node: NodeFolder, mirror: str | None) -> None:
    with _installer(node, mirror, say=lambda _: None) as installer:
        try:
            installer.fetch("rclone")
        except Exception as error:
            raise Refusal(
                f"rclone could not be installed on {os.uname().nodename}: {error}. Install it there or "
                "on the Airflow workers, or set [sky_airflow] tool_mirror.",
                "input",
            ) from None


def main() -> None:
    from http.client import HTTPException

    from .releases import BadChecksum

    with _installer(NodeFolder(sys.argv[2]), sys.argv[3], say) as installer:
        for name in sys.argv[4:]:
            try:
                installer.install(name)
            except BadChecksum as error:
                sys.exit(f"[sky] {error}")
            except (OSError, HTTPException, subprocess.CalledProcessError) as error:
                # The script may well install it by itself.
                say(f"Going on without {name}: {error}. Set [sky_airflow] tool_mirror if need be.")


@contextlib.contextmanager
def _installer(node: NodeFolder, mirror: str | None, say: Callable[[str], None]) -> Iterator[_Installer]:
    import tempfile

    tools = node.section("tools")
    (tools / "bin").mkdir(exist_ok=True)
    with files.locked(tools / "lock"), tempfile.TemporaryDirectory(dir=tools) as scratch:
        yield _Installer(tools, node.home, Path(scratch), mirror, say)


class _Installer:
    def __init__(
        self, tools: Path, home: Path, scratch: Path, mirror: str | None, say: Callable[[str], None]
    ) -> None:
        self.tools, self.home, self.scratch, self.mirror, self.say = tools, home, scratch, mirror, say

    def install(self, name: str) -> None:
        if name in _PYTHONS:
            self._python_environment()
        elif not (self.tools / "bin" / name).exists():
            self.fetch(name)

    def fetch(self, name: str) -> None:
        from .releases import fetch

        getattr(self, f"_unpack_{name}")(fetch(name, self.scratch, self.mirror, self.say))

    def _unpack_rclone(self, archive: Path) -> None:
        shutil.unpack_archive(archive, self.scratch)
        program = self.scratch / archive.stem / "rclone"
        program.chmod(0o755)
        os.replace(program, self.tools / "bin" / "rclone")

    def _unpack_uv(self, archive: Path) -> None:
        subprocess.run(["tar", "-xzf", archive, "--strip-components=1", "-C", self.scratch], check=True)
        for program in ("uvx", "uv"):
            os.replace(self.scratch / program, self.tools / "bin" / program)

    def _unpack_conda(self, installer: Path) -> None:
        prefix = self.tools / "conda"
        subprocess.run(["bash", installer, "-b", "-u", "-p", prefix], check=True, stdout=subprocess.DEVNULL)
        (self.tools / "bin" / "conda").symlink_to(prefix / "bin" / "conda")

    def _python_environment(self) -> None:
        folder, options = self.home / "sky-env", ["--system-site-packages"]
        if (folder / "bin" / "activate").exists():
            return
        self.say("Making the Python environment ~/sky-env.")
        if subprocess.run(["python3", "-m", "venv", *options, folder], capture_output=True).returncode:
            # Ubuntu leaves the venv module's pip out of its images.
            files.remove_tree(folder)
            if not shutil.which("uv"):
                self.install("uv")
            subprocess.run(["uv", "venv", "-q", "--seed", "--no-project", *options, folder], check=True)
