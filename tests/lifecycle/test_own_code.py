"""Every run executes its own code, in a folder that holds still."""

import asyncio
import contextlib
import os

import pytest

from sky_airflow.lifecycle.attempt import Runs
from sky_airflow.lifecycle.history import EarlierJob
from sky_airflow.lifecycle.teardown import Teardown, tear_down
from sky_airflow.spec.errors import InputError, JobFailed
from tests.rig.folders import contents, git, write
from tests.rig.site import Driver, endpoint
from tests.rig.waiting import wait_until

READ = 'printf \'"%s"\' "$(cat version)" > $SKY_RESULT'
MODEL = [{"sync": "save", "task": "save", "path": "model"}]


class Scheduler(Runs):
    def __init__(self):
        self.ended = set()

    def has_ended(self, run):
        return run.removeprefix("d/") in self.ended


class Code:
    """A working folder, sent as it is or as a repository."""

    def __init__(self, folder, by_url, **files):
        self.folder = folder
        self.workdir = {"url": str(folder)} if by_url else folder
        folder.mkdir()
        git(folder, "init")
        self.edit(**files)

    def edit(self, **files):
        write(self.folder, {name.replace("__", "/"): text for name, text in files.items()})
        git(self.folder, "add", ".")
        git(self.folder, "commit", "-m", "Edit")


@pytest.fixture(params=["folder", "url"])
def code(request, tmp_path):
    return Code(tmp_path / "code", request.param == "url", version="1", model__w="last week", config="a")


@pytest.fixture
def scheduler():
    return Scheduler()


def task(driver, run, scheduler, **fields):
    owner = {"dag_id": "d", "run_id": run, "task_id": "t", "map_index": -1}
    return driver.attempt(owner=owner, runs=scheduler, **fields)


def test_a_run_keeps_its_version_until_a_task_is_cleared(local, code, caplog):
    def version(**fields):
        return local.run(READ, local.attempt("train", **fields), workdir=code.workdir)["result"]

    assert version() == "1"
    assert f"commit {git(code.folder, 'rev-parse', 'HEAD')[:12]}, digest " in caplog.text
    code.edit(version="2")
    assert version(try_number=2) == local.run(READ, workdir=code.workdir)["result"] == "1"
    assert version(try_number=3, clearing="once") == "2"
    assert "is newer now: the task was cleared" in caplog.text
    code.edit(version="3")
    assert version(try_number=4, clearing="once") == "2"


def test_no_sending_undoes_what_a_job_wrote(local, code, caplog):
    script = "echo -n trained > model/w; echo -n mine > model/new; echo -n patched > config; chmod +x version"
    local.run(script, workdir=code.workdir, outputs=MODEL)
    local.run("true", workdir=code.workdir)
    code.edit(version="2", model__new="theirs")
    local.run("true", local.attempt(clearing="1"), workdir=code.workdir)
    held = {name: data for name, data in contents(local.workdir()).items() if not name.startswith(".git/")}
    assert held == {"version": b"2", "config": b"patched", "model/w": b"trained", "model/new": b"mine"}
    assert "were not sent: model/new" in caplog.text
    code.edit(config="b", model__w="this week")
    local.run("[ $(cat config model/w) = btrained ]", local.attempt(clearing="2"), workdir=code.workdir)


def test_code_does_not_change_under_a_running_job(trio, code, tmp_path):
    other, go = write(tmp_path / "other", {"version": "other"}), tmp_path / "go"

    async def scenario():
        script = f"touch {tmp_path}/on; until [ -e {go} ]; do sleep 0.05; done; {READ}"
        first = asyncio.ensure_future(trio.running(script, workdir=code.workdir))
        await asyncio.to_thread(wait_until, (tmp_path / "on").exists)
        # With the same code, even a cleared task need not wait.
        assert (await trio.running(READ, trio.attempt(clearing="1"), workdir=code.workdir))["result"] == "1"
        second = asyncio.ensure_future(trio.running(READ, workdir=other))
        await asyncio.sleep(1)
        assert not second.done()
        go.touch()
        return [(await each)["result"] for each in (first, second)]

    assert asyncio.run(scenario()) == ["1", "other"]


def test_jobs_that_start_together_each_read_their_own_code_on_every_rank(trio, tmp_path):
    async def sweep():
        folders = [write(tmp_path / name, {"version": name}) for name in "abab"]
        script = "[ $(cat version) = $OWN ] && sleep 0.1 && [ $(cat version) = $OWN ]"
        return await asyncio.gather(
            *(trio.running(script, workdir=each, envs={"OWN": each.name}) for each in folders)
        )

    assert [outcome["exit_code"] for outcome in asyncio.run(sweep())] == [0] * 4


def test_a_rank_that_outlasts_the_head_keeps_its_code_too(trio, tmp_path):
    async def scenario():
        first, second = (write(tmp_path / name, {"version": name}) for name in "ab")
        script = (
            f"[ $SKYPILOT_NODE_RANK = 2 ] || exit 0; sleep 0.5; touch {tmp_path}/on; sleep 1; grep a version"
        )
        running = asyncio.ensure_future(trio.running(script, workdir=first))
        await asyncio.to_thread(wait_until, (tmp_path / "on").exists)
        return await asyncio.gather(running, trio.running("grep b version", workdir=second))

    assert [outcome["exit_code"] for outcome in asyncio.run(scenario())] == [0, 0]


def test_a_retry_ends_its_stranded_rank_and_the_task_that_waited_for_it_runs_beside(trio, tmp_path, caplog):
    first, second = (write(tmp_path / name, {"version": name}) for name in "ab")

    async def scenario():
        script = f"[ $SKYPILOT_NODE_RANK = 2 ] || exit 0; sleep 0.5; touch {tmp_path}/on; sleep 600"
        dying = asyncio.ensure_future(trio.running(script, trio.attempt("train"), workdir=first))
        await asyncio.to_thread(wait_until, (tmp_path / "on").exists)
        dying.cancel()
        waiting = asyncio.ensure_future(trio.running(f"touch {tmp_path}/ran", workdir=second))
        await asyncio.to_thread(wait_until, lambda: "Waiting for train" in caplog.text)
        script = f"until [ -e {tmp_path}/ran ]; do sleep 0.05; done"
        retry = trio.running(script, trio.attempt("train", try_number=2), workdir=second)
        return await asyncio.wait_for(asyncio.gather(waiting, retry), 25)

    assert [outcome["exit_code"] for outcome in asyncio.run(scenario())] == [0, 0]


def test_code_that_other_code_replaced_comes_back_as_it_was_after_setup(trio, tmp_path):
    first, second = (write(tmp_path / name, {"version": name, f"only/{name}": ""}) for name in "ab")
    trio.set_up("echo -n ' patched' >> version", workdir=first)
    assert trio.run(READ, workdir=second)["result"] == "b"
    write(first, {"version": "edited"})
    assert trio.run(f"[ $(ls only) = a ] && {READ}", workdir=first)["result"] == "a patched"


def test_a_reservation_lapses_with_its_task(local, scheduler, tmp_path):
    attempt = task(local, "run", scheduler)
    local.run("true", attempt)
    doer = {"work": "dead", "attempt": "1", "owner": attempt.owner, "clearing": None, "resend": False}
    assert local.ask("versions.reserve", task=doer, source="any", finished=[])[0]["turn"] == "send"
    scheduler.is_under_way = lambda owner: False
    code = write(tmp_path / "code", {"version": "1"})
    assert local.run(READ, task(local, "run", scheduler), workdir=code)["result"] == "1"


@pytest.mark.parametrize("place", ["trio", "remote"])
def test_runs_that_overlap_get_a_folder_each_and_later_ones_reuse_them(request, place, scheduler, tmp_path):
    driver = request.getfixturevalue(place)

    def set_up(run, name):
        script = f"[ $SKYPILOT_NODE_RANK != 0 ] || cat version >> {tmp_path}/setups"
        driver.set_up(script, task(driver, run, scheduler), workdir=write(tmp_path / name, {"version": name}))

    def version(run, **fields):
        script = f'[ "$(cat version)" = "$(cat ~/sky_workdir/version)" ] && {READ}'
        return driver.run(script, task(driver, run, scheduler, **fields))["result"]

    set_up("first", "a")
    set_up("second", "b")
    assert (version("first"), version("second"), version("visitor", is_guest=True)) == ("a", "b", "a")
    driver.sync("~/sky_workdir/version", tmp_path / "saved", task(driver, "second", scheduler))
    assert (tmp_path / "saved").read_text() == "b"
    scheduler.ended = {"first", "second"}
    set_up("third", "a")
    set_up("fourth", "b")
    assert (version("third"), version("fourth")) == ("a", "b")
    assert (tmp_path / "setups").read_text() == "ab"


def test_a_folder_with_an_unsaved_model_is_not_reused_and_a_reused_one_is_not_saved(
    local, scheduler, tmp_path
):
    def train(run):
        job = local.run(
            f"echo -n {run} > model", task(local, run, scheduler), outputs=[{**MODEL[0], "sync": run}]
        )
        scheduler.ended.add(run)
        return EarlierJob("train", job["job_id"], [0])

    def save(run, job):
        local.earlier_jobs = [job]
        local.sync("model", tmp_path / run, task(local, run, scheduler))
        local.earlier_jobs = []
        return (tmp_path / run).read_text()

    first, second = train("1"), train("2")
    assert (save("1", first), save("2", second)) == ("1", "2")
    train("3")
    with pytest.raises(InputError, match=r"reused the working folder.*Clear train"):
        save("1", first)
    assert (tmp_path / "1").read_text() == "1"


def test_the_save_of_a_failed_job_does_not_take_a_later_runs_files(local, scheduler, tmp_path):
    def train_and_save(run, ending):
        outputs = [{"sync": run, "task": "t", "path": "model"}]
        with contextlib.suppress(JobFailed):
            local.run(f"echo -n {run} > model; {ending}", task(local, run, scheduler), outputs=outputs)
        save(run)
        scheduler.ended.add(run)

    def save(run):
        local.sync("model", tmp_path / run, task(local, run, scheduler), missing_ok=True)

    train_and_save("1", "false")
    train_and_save("2", "true")
    with pytest.raises(InputError, match=r"reused the working folder.*Clear t "):
        save("1")
    save("2")
    assert [(tmp_path / run).read_text() for run in "12"] == ["1", "2"]
    train_and_save("1", "true")


def test_teardown_leaves_the_cluster_to_a_run_that_still_needs_it(local, scheduler):
    for run in "ab":
        local.run("true", task(local, run, scheduler))
    wish = Teardown(local.request.id, local.request.hardware, is_shared=True)
    first, second = (asyncio.run(tear_down(task(local, run, scheduler), wish)) for run in "ab")
    assert (first["removed"], first["failure"], "d/b" in first["notice"]) == (0, None, True)
    assert second["removed"] == 1


def test_a_setup_with_no_folder_of_its_own_runs_again_for_new_code(local, tmp_path):
    for version in "112":
        local.set_up(workdir=write(tmp_path / "code", {"version": version}))
        local.set_up("cat version >> ~/ran")
    assert (local.home() / "ran").read_text() == "12"


def test_a_failure_before_the_job_does_not_block_the_folder(local, tmp_path):
    with pytest.raises(JobFailed):
        local.run("true", workdir={"url": str(tmp_path / "typo")})
    assert local.run(READ, workdir=write(tmp_path / "code", {"version": "1"}))["result"] == "1"


@pytest.mark.parametrize("is_taken", [False, True])
def test_sky_workdir_on_a_pools_host(site, sshd, tmp_path, is_taken):
    site.hosts["box"] = endpoint(sshd)
    theirs = (
        write(sshd.home / "sky_workdir", {"version": "theirs"}) if is_taken else sshd.home / "sky_workdir"
    )
    (sshd.home / "data").write_text("shared")
    with Driver(site, "ssh/box", name="a") as a, Driver(site, "ssh/box", name="b") as b:
        a.run(f'[ "$HOME" = {sshd.home} ]')
        assert os.path.lexists(theirs) == is_taken
        for driver in (a, b):
            name = driver.request.name
            files = {"version": name, "go.sh": f"cd ~/sky_workdir && cat ~/data > ~/made-by-{name} && {READ}"}
            assert driver.run("bash go.sh", workdir=write(tmp_path / name, files))["result"] == name
            driver.sync(f"~/made-by-{name}", tmp_path / "saved")
    assert [(sshd.home / f"made-by-{name}").read_text() for name in "ab"] == ["shared"] * 2
    assert (contents(theirs), os.path.lexists(theirs)) == (
        {"version": b"theirs"} if is_taken else {},
        is_taken,
    )
