"""Scripts behave as in the user's own shell, and their output arrives whole."""

import json
import subprocess
import sys

import pytest

from sky_airflow.spec.errors import InputError, JobFailed


@pytest.mark.parametrize(
    ("script", "exit_code"),
    [
        ("false\ntrue", 0),
        ("set -e\nfalse\ntrue", 1),
        ("echo hi\nfalse\n    \n", 1),
        ("exit 42", 42),
        ("exec sh -c 'exit 3'", 3),
        ("trap 'exit 9' EXIT", 9),
        ("kill -9 $$", 137),
        ("kill 0", 143),
        ("if then", 2),
        ("no-such-program", 127),
        ("exec >/dev/null 2>&1 </dev/null; exit 5", 5),
        ("cat; read line; exit 6", 6),
        ("cd /\r\nexit 7\r\n", 7),
        ("kill $PPID; exit 0", 0),
        ("cat <<EOF\nno end", 0),
    ],
)
def test_the_exit_status_is_the_one_bash_gives(local, script, exit_code):
    if not exit_code:
        assert local.run(script)["exit_code"] == 0
        return
    with pytest.raises(JobFailed, match=f"exit code {exit_code} on rank 0") as failure:
        local.run(script)
    assert failure.value.exit_code == exit_code


def test_every_command_is_logged_and_a_failure_ends_with_the_last_lines(remote, printed):
    with pytest.raises(JobFailed, match=r"last lines:\none\ntwo\nthree$"):
        remote.run("echo one\necho two >&2\necho three > /dev/stdout\nexit 1")
    assert printed == ["one", "two", "three"]


def test_no_line_of_a_long_log_is_lost(remote, printed):
    remote.run("seq 200000")
    assert printed == [str(number) for number in range(1, 200_001)]


def test_both_streams_can_flood_at_once(remote, printed):
    remote.run("yes $(printf %01023d 1) | head -n 10240 & yes $(printf %01023d 2) | head -n 10240 >&2; wait")
    assert sum(map(len, printed)) == 2 * 10240 * 1023


def test_bytes_that_are_not_text_are_shown(local, printed):
    local.run(r"printf 'caf\xc3\xa9 \xff\x00 100%%s\n\nno newline'")
    assert printed == ["café \\xff\\x00 100%s", "", "no newline"]


def test_progress_is_thinned_and_a_huge_line_is_kept(local, printed):
    local.run(r"for i in $(seq 2000); do printf '\r%d%%' $i; done; printf '\r\n%01000000d\r\n' 7")
    assert printed[0] == "1%"
    assert len(printed) < 70
    assert "".join(printed[printed.index("2000%") + 1 :]) == "7".zfill(1_000_000)


def test_envs_arrive_byte_for_byte_and_the_job_can_be_rerun_by_hand(local):
    value = "a'b\"c $HOME `id` \\ \r\n é\n\n"
    local.run('printf %s "$ODD" > got', envs={"ODD": value})
    got = local.workdir() / "got"
    assert got.read_bytes() == value.encode()
    got.unlink()
    (rerun,) = local.home().glob(".sky_airflow/clusters/*/jobs/*/rerun.sh")
    subprocess.run(
        [rerun], env={"HOME": local.home()}, check=True, capture_output=True, start_new_session=True
    )
    assert got.read_bytes() == value.encode()


def test_the_workers_own_secrets_stay_out_of_a_local_job(site, monkeypatch, request, printed):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "planted")
    request.getfixturevalue("local").run("env")
    assert "SKYPILOT_NODE_RANK=0" in printed
    assert not [line for line in printed if "planted" in line]


def test_conda_set_up_below_the_interactive_guard_works_in_nested_scripts(remote, sshd, printed):
    (sshd.home / ".bashrc").write_text(
        "case $- in *i*) ;; *) return;; esac\n"
        'echo welcome; cd /; export PATH=/mine:$PATH\nconda() { export CONDA_DEFAULT_ENV="$2"; }\n'
    )
    remote.run(
        "conda activate a; echo $CONDA_DEFAULT_ENV ${PATH%%:*} ${PWD##*/}\n"
        "bash -c 'conda activate b; echo $CONDA_DEFAULT_ENV'"
    )
    assert printed == ["a /mine workdir", "b"]


@pytest.mark.parametrize(
    "bashrc", ["exit 1", "exec sh", "set -eu; false", "read answer", "trap '' TERM; exec 1>&-"]
)
def test_a_start_up_file_cannot_break_a_job(local, bashrc):
    (local.home() / ".bashrc").write_text(bashrc + "\n")
    with pytest.raises(JobFailed, match=r"exit code 4 (.|\n)*ran$"):
        local.run("echo ran; exit 4")


def test_a_start_up_files_helpers_limits_and_mask_are_kept(local, printed):
    (local.home() / ".bashrc").write_text(
        '__go() { builtin cd "$@"; }; cd() { __go "$@"; }; ulimit -Sn 777; umask 027'
    )
    local.run("cd /usr; pwd; ulimit -n; umask")
    assert printed == ["/usr", "777", "0027"]


def test_the_tasks_name_is_not_among_the_arguments_of_its_bash(local, printed):
    """Or `pkill -f tensorboard` would end the script that is about to start one."""
    local.run("tr '\\0' ' ' < /proc/$$/cmdline", local.attempt("tensorboard"))
    assert printed[0].startswith("bash ") and "tensorboard" not in printed[0]


def test_a_start_up_file_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    code = (
        "import os, pathlib; from sky_airflow.runner import processes, shell; shell.START_UP_LIMIT_S = 0.3;"
        "print(shell.user_environment(processes.Family(lambda: 0),"
        " pathlib.Path.home(), dict(os.environ), False, '.'))"
    )
    (tmp_path / ".bashrc").write_text("sleep 600\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", code], timeout=20) == b"None\n"


def test_secrets_are_masked_even_when_split_and_never_reach_the_disk(local, printed):
    script = 'echo "$KEY"; printf %s "${KEY:0:5}"; sleep 0.2; echo "${KEY:5}"\n'
    script += 'echo "{\\"k\\": \\"$KEY\\"}" >$SKY_RESULT'
    outcome = local.run(script, secrets={"KEY": "hunter2-hunter2"})
    assert printed == ["***", "***"]
    assert outcome["result"] == {"k": "***"}
    holders = [
        path.name
        for path in local.home().rglob("*")
        if path.is_file() and not path.is_symlink() and b"hunter2" in path.read_bytes()
    ]
    assert holders == ["result.json"]  # The script itself wrote that one.


def test_the_result_is_returned_and_a_broken_one_is_named(local):
    assert local.run("""echo '{"loss": NaN, "n": 1}' > $SKY_RESULT""")["result"] == {"loss": "NaN", "n": 1}
    with pytest.raises(JobFailed, match=r"\$SKY_RESULT is not usable"):
        local.run("echo accuracy=1 > $SKY_RESULT")


def test_every_rank_gets_skypilots_variables(trio):
    trio.run(
        "python3 -c 'import json, os; print(json.dumps(dict(os.environ)))' > env; cp $SKY_HOSTFILE hosts"
    )
    ips = trio.cluster.ips
    assert len(set(ips)) == 3
    for rank in range(3):
        env = json.loads((trio.workdir(rank) / "env").read_text())
        assert env["SKYPILOT_NODE_RANK"] == str(rank)
        assert env["SKYPILOT_NODE_IPS"] == "\n".join(ips)
        assert (env["SKYPILOT_NUM_NODES"], env["SKYPILOT_NUM_GPUS_PER_NODE"]) == ("3", "0")
        assert (env["SKY_HEAD_IP"], env["HOME"]) == (ips[0], str(trio.home(rank)))
        assert json.loads(env["SKYPILOT_CLUSTER_INFO"])["cluster_name"] == "test"
        assert (trio.workdir(rank) / "hosts").read_text() == "".join(f"{ip} slots=1\n" for ip in ips)


def test_the_three_forms_of_a_command(trio, printed):
    trio.run(lambda rank, ips: None if rank == 1 else f"echo {rank} of {len(ips)}")
    trio.run(lambda ips: {ips[1]: "echo alone"})
    assert sorted(printed) == ["[rank 0] 0 of 3", "[rank 1] alone", "[rank 2] 2 of 3"]
    with pytest.raises(InputError, match="keys are among"):
        trio.run(lambda ips: {"elsewhere": "true"})
    with pytest.raises(InputError, match="nothing to run"):
        trio.run(lambda rank, ips: None)


def test_pip_on_a_local_node_installs_into_the_node(local, printed):
    local.set_up("pip --version")
    local.run("command -v python")
    assert f"from {local.home()}/sky-env/" in printed[-2]
    assert printed[-1] == f"{local.home()}/sky-env/bin/python"


def test_nothing_that_postgres_refuses_reaches_a_result_or_an_error(local):
    assert local.run(r"""echo '{"a\u0000": ["\ud800"]}' > $SKY_RESULT""")["result"] == {"a\\x00": ["\\ud800"]}
    with pytest.raises(JobFailed, match=r"a\\x00b$"):
        local.run(r"printf 'a\0b'; false")
