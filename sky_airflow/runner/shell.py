"""The environment of the user's own shell.

Start-up files may print, exit, hang or exec another shell. So they run in a shell of their own,
which only reports what they set, and the job's bash starts from that report.
"""

from __future__ import annotations

import os
import shlex
import subprocess
from pathlib import Path

from .processes import Family

START_UP_LIMIT_S = 30

# Exported, so that `conda activate` and `module load` also work in scripts that the script calls.
_REPORT = r"""
set +eu
export PATH=$PATH:~/.local/bin:$1
if ! declare -F conda; then
  for c in "$(command -v conda)" {~/,/opt/}{conda,miniconda3,miniforge3,anaconda3}/bin/conda; do
    [ -x "$c" ] && eval "$("$c" shell.bash hook)" && break
  done
fi
if [ -f ~/sky-env/bin/activate ] && [ -z "$VIRTUAL_ENV" ] && [ "${CONDA_DEFAULT_ENV:-base}" = base ]; then
  conda deactivate  # Or a later `conda activate` would land behind it in PATH.
  export VIRTUAL_ENV=~/sky-env PATH=~/sky-env/bin:$PATH
fi
while read -r _ _ name; do
  case $name in *conda*|*mamba*|module|ml|_module_raw) export -f "$name" ;; esac
done < <(declare -F)
{
  echo 'unset BASH_ENV; shopt -s extglob'; umask -p
  for limit in c l n s u v; do printf 'ulimit 2>&- -S%s ' $limit; ulimit -S$limit; done
  declare -f; alias; shopt -p expand_aliases
} >| "$0/functions.sh"
command -p env -0 >| "$0/environment"
"""


def user_environment(
    family: Family, scratch: Path, env: dict[str, str], login: bool, programs: Path
) -> dict[str, str] | None:
    """The variables that an interactive bash would have, or None if it never got that far."""
    argv = ["bash", "-ic", _REPORT, str(scratch), str(programs)]
    if login:
        argv = ["bash", "-lc", "exec " + shlex.join(argv)]
    quiet = subprocess.DEVNULL
    shell = family.spawn(argv, stdout=quiet, stderr=quiet, cwd=env["HOME"], env=env)
    if not shell.ended.wait(START_UP_LIMIT_S):
        shell.end()
    report = scratch / "environment"
    if not report.exists():
        return None
    pairs = [os.fsdecode(pair).partition("=") for pair in report.read_bytes().split(b"\0") if pair]
    report.unlink()
    return {**{name: value for name, _, value in pairs}, "BASH_ENV": str(scratch / "functions.sh")}


def rerun_script(workdir: Path, script: Path, envs: dict[str, str], secret_names: list[str]) -> str:
    """A script that repeats the job from someone's terminal."""
    return "\n".join(
        [
            "#!/bin/bash -i",
            *(f': "${{{name}:?is a secret: export it first}}"' for name in secret_names),
            *(f"export {name}={shlex.quote(value)}" for name, value in envs.items()),
            f"cd {shlex.quote(str(workdir))} && source {shlex.quote(str(script))}\n",
        ]
    )
