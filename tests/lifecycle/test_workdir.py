"""The working folder arrives as git sees it, and setup is not repeated without need."""

import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sky_airflow.spec.errors import InputError, JobFailed
from sky_airflow.transport.workdir import read
from tests.rig.folders import git, write


def listing(folder):
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return sorted(str(path) for path in paths if ".git" not in path.parts)


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "repo"
    write(
        folder, {"train.py": "v1", ".gitignore": "data/\n*.log\n!keep.log\n/top\nlogs\n", "data/tracked": "t"}
    )
    git(folder, "init", "-b", "main")
    git(folder, "add", "-f", ".")
    git(folder, "commit", "-m", "First")
    return folder


def test_it_holds_what_git_lists_with_modes_and_links(local, repo, caplog):
    odd = "sub/-a 'b\" $c\né"
    write(repo, {"data/big": "", "a.log": "", "keep.log": "", "top": "", "sub/top": "", odd: "x", "mine": ""})
    write(
        repo,
        {
            "sub/.gitignore": "!b.log\r\nsecret\r\n",
            "sub/b.log": "",
            "sub/secret": "",
            ".git/info/exclude": "mine",
        },
    )
    (repo / "train.py").chmod(0o755)
    (repo / "link").symlink_to("/nowhere")
    local.set_up("git rev-parse HEAD > ~/head; git fsck; git reflog | grep First", workdir=repo)
    assert listing(local.workdir()) == sorted(
        git(repo, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]
    )
    assert (local.workdir() / "train.py").stat().st_mode & 0o777 == 0o755
    assert os.readlink(local.workdir() / "link") == "/nowhere"
    assert (local.home() / "head").read_text() == git(repo, "rev-parse", "HEAD")
    assert "Left out for .gitignore: a.log, data/big, top" in caplog.text


PIECES = [
    "*",
    "*",
    "?",
    "a",
    "b",
    ".py",
    "[a-c]",
    "[!a]",
    "[c-a]",
    "[[:digit:]]",
    "[",
    "\\#d",
    "\\[a]",
    "e f",
    "c",
]
SEGMENTS = st.just("**") | st.lists(st.sampled_from(PIECES), min_size=1, max_size=2).map("".join).filter(
    "**".__ne__
)
RULES = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/", "#"]),
    st.lists(SEGMENTS, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", " ", "\r", "\\"]),
).map("".join)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("tree"), ["a", "ab", "a.py", "c1", "#d", "e f", "[a]"]
    write(folder, {top + name: "" for top in ("", "b/", "c/", "b/b/", "b/c/b/") for name in names})
    git(folder, "init")
    return folder


@settings(max_examples=300)
@given(rules=st.lists(RULES, min_size=1, max_size=4))
@example(rules=["*", "!*/", "!*.py"])
@example(rules=["b/**", "!b/a"])
@example(rules=["b/**/"])
def test_any_ignore_file_is_read_as_git_reads_it(tree, rules):
    (tree / ".gitignore").write_text("\n".join(rules) + "\n")
    sent = [path for path, entry in read(tree).manifest.items() if entry[0] != "dir" and ".git/" not in path]
    assert sorted(sent) == sorted(git(tree, "ls-files", "-zo", "--exclude-standard").split("\0")[:-1])


def test_a_subfolder_obeys_the_repositorys_rules_unless_they_hide_all_of_it(local, repo):
    write(repo, {"job/a.py": "", "job/a.log": "", "data/job/b.log": ""})
    local.set_up(workdir=repo / "job")
    assert listing(local.workdir()) == ["a.py"]
    local.set_up(workdir=repo / "data" / "job")
    assert listing(local.workdir()) == ["b.log"]


def test_skyignore_replaces_gitignore_and_can_leave_out_git(local, repo):
    write(repo, {".skyignore": "\ufeff.git\r\n*.py\r\n", "a.log": ""})
    local.set_up(workdir=repo)
    assert listing(local.workdir()) == [".gitignore", ".skyignore", "a.log", "data/tracked"]
    assert not (local.workdir() / ".git").exists()


def test_credentials_in_git_stay_behind(local, repo):
    git(repo, "remote", "add", "origin", "https://me:planted@example.invalid/repo.git")
    git(repo, "config", "http.https://example.invalid/.extraheader", "AUTHORIZATION: basic planted")
    git(repo, "config", "credential.helper", "!echo password=planted")
    git(repo, "config", "user.name", "Kept")
    write(repo, {".git/credentials": "planted", ".git/FETCH_HEAD": "of https://planted@example.invalid/repo"})
    local.set_up(workdir=repo)
    assert not [
        path for path in local.workdir().rglob("*") if path.is_file() and b"planted" in path.read_bytes()
    ]
    assert git(local.workdir(), "remote", "get-url", "origin") == "https://example.invalid/repo.git\n"
    assert git(local.workdir(), "config", "--local", "user.name") == "Kept\n"


def test_a_later_sync_sends_changes_and_removes_only_what_it_put_there(local, tmp_path, caplog):
    folder = tmp_path / "code"
    write(
        folder,
        {"same": "1", "edited": "1", "spoiled": "1", "old/gone": "1", "shared/gone": "1", "turns": "1"},
    )
    local.set_up("echo 2 > spoiled; echo model > shared/model", workdir=folder)
    stamp = (folder / "edited").stat()
    subprocess.run(["rm", "-r", "old", "shared", "turns"], cwd=folder, check=True)
    write(folder, {"edited": "2", "turns/folder": "1"})
    os.utime(folder / "edited", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    local.set_up(workdir=folder)
    contents = {name: (local.workdir() / name).read_text() for name in listing(local.workdir())}
    assert contents == {
        "same": "1",
        "edited": "2",
        "spoiled": "1",
        "shared/model": "model\n",
        "turns/folder": "1",
    }
    assert not (local.workdir() / "old").exists()
    assert "4 files, 3 sent" in caplog.text


def test_setup_is_skipped_only_when_script_envs_and_contents_already_succeeded(local, repo, caplog):
    def ran(script="echo >> ~/runs", **changes):
        local.set_up(script, **{"workdir": repo, "envs": {"A": "1"}, **changes})
        count = len((local.home() / "runs").read_text())
        (local.home() / "runs").write_text("")
        return count == 1

    assert ran()
    os.utime(repo / "train.py", (0, 0))
    git(repo, "status")
    assert not ran()
    assert "Skipped setup on rank 0" in caplog.text
    assert ran("echo >> ~/runs # other")
    assert ran(envs={"A": "2"})
    assert ran()
    write(repo, {"train.py": "v2"})
    assert ran()
    for _ in range(2):
        with pytest.raises(JobFailed, match="The setup step failed with exit code 1"):
            local.set_up("false")


@pytest.mark.parametrize("from_git", [False, True])
def test_a_setup_whose_edits_a_sync_undid_runs_again(local, repo, from_git):
    for _ in range(2):
        local.set_up("sed -i s/v1/patched/ train.py", workdir={"url": str(repo)} if from_git else repo)
        assert (local.workdir() / "train.py").read_text() == "patched"


def test_post_setup_waits_for_every_node(trio, tmp_path):
    script = f"sleep 0.$((SKYPILOT_SETUP_NODE_RANK * 3)); echo >> {tmp_path}/done"
    trio.set_up(script, post_setup=lambda ips: {ips[0]: f"wc -l < {tmp_path}/done > seen"})
    assert (trio.workdir() / "seen").read_text() == "3\n"


def test_a_git_url_at_a_branch_a_tag_or_a_short_commit(local, repo):
    first = git(repo, "rev-parse", "HEAD").strip()
    git(repo, "tag", "-a", "v1", "-m", "One")
    write(repo, {"train.py": "v2"})
    git(repo, "commit", "-am", "Second")
    for ref, content in [(first[:8], "v1"), ("main", "v2"), ("v1", "v1"), (None, "v2")]:
        local.set_up(workdir={"url": f"file://{repo}", "ref": ref})
        assert (local.workdir() / "train.py").read_text() == content
    with pytest.raises(JobFailed, match=r"no ref \$\(touch hit\)"):
        local.set_up(workdir={"url": str(repo), "ref": "$(touch hit)"})
    with pytest.raises(InputError, match="GIT_TOKEN"):
        local.set_up(workdir={"url": "https://me:token@example.invalid/repo"})


def test_a_missing_folder_is_named(local, tmp_path):
    with pytest.raises(InputError, match="typo is not a folder"):
        local.set_up("true", workdir=tmp_path / "typo")


@pytest.mark.parametrize("phase", ["run", "set_up"])
def test_rejoining_a_job_leaves_its_files_alone(local, repo, phase):
    first = local.attempt()
    for attempt in (first, local.attempt(first.work, id=first.id, try_number=2)):
        getattr(local, phase)("echo -n trained > train.py", attempt, workdir=repo)
    assert (local.workdir() / "train.py").read_text() == "trained"


def test_a_job_is_rejoined_though_its_folder_has_gone_from_the_worker(local, repo):
    first = local.attempt()
    job_id = local.run("true", first, workdir=repo)["job_id"]
    retry = local.attempt(first.work, id=first.id, try_number=2)
    assert local.run("true", retry, workdir=repo / "gone")["job_id"] == job_id


def test_a_setup_whose_daemon_was_ended_runs_again(local):
    for _ in range(2):
        local.set_up("sleep 600 & echo $! > ~/daemon", local.attempt("setup"))
    assert local.run("kill -0 $(cat ~/daemon)")["exit_code"] == 0


def test_a_data_set_left_in_the_folder_is_refused_before_anything_is_sent(local, repo):
    with open(repo / "images.tar", "wb") as sparse:
        sparse.truncate(21 << 30)
    with pytest.raises(InputError, match=r"over 20 GiB, with images.tar"):
        local.set_up(workdir=repo)
    assert listing(local.workdir()) == []
