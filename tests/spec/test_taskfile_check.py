import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from sky_airflow.cli import main

GOOD = """\
name: train
resources: {infra: azure, priority: 5}
envs: {BUCKET: }
secrets: {TOKEN: }
workdir: .
file_mounts: {/data: s3://$BUCKET}
setup: pip install torch
run: python train.py
"""
OPTIONS = ["--env", "BUCKET=images", "--env", "TOKEN=hunter2", "--infra", "aws"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.yaml").write_text(GOOD)


def check(*arguments):
    return CliRunner().invoke(main, ["check", *arguments])


def test_it_shows_the_phases_and_warnings_without_airflow(tmp_path):
    script = "import sys; sys.modules['airflow'] = None; from sky_airflow.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "check", "good.yaml", *OPTIONS],
        capture_output=True,
        text=True,
        check=True,
    )
    assert [line.strip() for line in result.stdout.splitlines()] == [
        "good.yaml:",
        "train",
        "provision: 1 node of Resources(infra='aws')",
        "mount_data: COPY s3://images to /data",
        f"setup: sends {tmp_path}; after mount_data",
        "run: after mount_data, setup",
        "teardown",
    ]
    (warning,) = result.stderr.splitlines()
    assert warning.startswith(f"Warning: {tmp_path}/good.yaml:2: resources.priority: ")


def test_bad_files_do_not_stop_the_rest():
    Path("paths.yaml").write_text("workdir: w\nfile_mounts: {/a: a, /b: {name: bucket, source: [., b]}}")
    result = check("absent.yaml", "paths.yaml", "good.yaml", *OPTIONS)
    assert result.exit_code == 1
    for problem in ("Cannot read", "/w is not a folder", "/a does not exist", "/b does not exist"):
        assert problem in result.stderr
    assert "run: after" in result.stdout


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ([], 1, "No value is given for BUCKET"),
        (["--env", "BUCKET=images"], 1, "'azure' is not supported"),
        (["--env", "BUCKET"], 2, "NAME=VALUE"),
    ],
)
def test_what_the_options_must_supply(options, code, message):
    result = check("good.yaml", *options)
    assert result.exit_code == code
    assert message in result.stderr
