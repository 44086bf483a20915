"""The demo runs from an installed package, away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.demo.command import PATIENCE_S, Demo

pytestmark = pytest.mark.timeout(2 * PATIENCE_S)

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture
def repository(tmp_path):
    """The working tree as a new repository, so that uncommitted changes count and old builds do not."""
    folder = tmp_path / "repository"
    git = ["git", "--git-dir", folder / ".git", "--work-tree", CHECKOUT]
    run("git", "init", "--quiet", folder)
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--quiet", "-m", "Test")
    run("git", "-C", folder, "checkout", "--quiet", ".")
    return folder


def test_from_a_wheel(tmp_path, repository):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    with Demo(tmp_path, program=install(wheel, tmp_path / "project")) as demo:
        demo.assert_trained()


def test_from_a_git_url(tmp_path, repository):
    program = install(f"git+{repository.as_uri()}", tmp_path / "project")
    with Demo(tmp_path, program=program) as demo:
        demo.assert_trained()


def install(requirement, project):
    """Into a git-ignored .venv, the usual place, where git's rules could hide the demo's working folder."""
    run("git", "init", "--quiet", project)
    (project / ".gitignore").write_text(".venv/\n")
    run(sys.executable, "-m", "venv", project / ".venv")
    run(project / ".venv/bin/pip", "install", "--quiet", "-c", CHECKOUT / "constraints.txt", requirement)
    run(project / ".venv/bin/pip", "check")
    return project / ".venv/bin/sky-airflow"


def run(*command):
    subprocess.run(command, check=True)
