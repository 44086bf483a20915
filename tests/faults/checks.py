"""The promises, checked from outside Airflow and the provider."""

import contextlib
import hashlib
import re
import time
from collections import Counter, defaultdict

from cryptography.fernet import Fernet

from tests.faults.run import INPUT_BYTES, patiently, processes_on
from tests.rig.processes import processes_naming

FOLDERS = {"ckpt": "ckpt", "model": "save"}


def no_orphans(run):
    """Before teardown has had its turn, no script, transfer or runner is left on any node."""

    def is_work(info):
        runner = "supervisor" in str(info["cmdline"])
        return runner or info["name"] == "rclone" or "MARKS" in (info["environ"] or {})

    def left():
        machines = [instance.machine for instance in run.cloud.instances() if instance.state == "running"]
        infos = [process.info for machine in machines for process in processes_on(machine)]
        return [info["cmdline"] for info in infos if is_work(info)]

    with contextlib.suppress(AssertionError):
        patiently(lambda: not left(), "the job's processes to end", 45)
    assert not (orphans := left()), f"Orphaned: {orphans}"


def no_secret_in_flight(run):
    """In the places that last only as long as the task."""
    fernet = Fernet(run.airflow.env["AIRFLOW__CORE__FERNET_KEY"])
    triggers = [fernet.decrypt(kwargs) for (kwargs,) in run.site.postgres.rows("SELECT kwargs FROM trigger")]
    _no_secret(run.site, {"a trigger's arguments": b"".join(triggers)})
    assert not processes_naming(run.site.secret), "The secret is in a process's arguments"


def aftermath(run):
    outcome = run.case.outcome
    colour = run.wait()
    assert colour == outcome.colour, f"The run's state is {colour}, not {outcome.colour}"
    _colour_is_explained(run, outcome)
    _jobs_ran_once(run, outcome)
    _no_machine_is_left(run, kept=(run.case.nodes - outcome.lost) * outcome.kept)
    _no_output_is_lost(run, outcome)
    _no_line_is_lost(run)
    files = [*run.log_files(), *run.airflow.home.glob("*.log")]
    _no_secret(
        run.site, {"the database": run.site.postgres.dump(), **{file: file.read_bytes() for file in files}}
    )


def reaper_spares_only_success(run):
    """It deletes what nobody tore down, but for a successful job's files. Those can be fetched."""
    for _ in range(2):  # Where the cloud gives no stop time, the first pass only notes one.
        time.sleep(2)
        run.command("reap", AIRFLOW__SKY_AIRFLOW__REAP_AFTER="1s")
    if run.moment == "save":
        _no_machine_is_left(run, kept=run.case.nodes)
        _no_output_is_lost(run, run.case.outcome)
        _kept_files_can_be_fetched(run)
    _no_machine_is_left(run, kept=0)


def _kept_files_can_be_fetched(run):
    """After that, nothing is in the way of a teardown that is not forced."""
    cluster, folder = run.cloud.instances()[0].tags["sky-cluster"], run.marks / "fetched"
    run.command("fetch", cluster, f"file://{folder}")
    files = [file for file in folder.glob("model/**/*") if file.is_file()]
    _same_files(_merged(run, "model", "model"), {str(f.relative_to(folder)): f.read_bytes() for f in files})
    if run.cloud.instances():
        run.command("down", cluster)


def _colour_is_explained(run, outcome):
    states = run.states()
    if outcome.colour == "success":
        assert set(states.values()) == {"success"}, "The run is green, but not all its tasks are"
    assert states["teardown"] == outcome.teardown, f"Teardown is {states['teardown']}"
    if outcome.says:
        assert states[run.task] == "failed", f"{run.task} is {states[run.task]}"
        assert re.search(outcome.says, run.errors(run.task), re.I), f"The error does not say {outcome.says!r}"


def _jobs_ran_once(run, outcome):
    assert not (run.marks / "overlap").exists(), "Two attempts of the job ran at once"
    starts = Counter(run.marked("starts"))
    expected = Counter({str(rank): outcome.starts for rank in range(run.case.nodes)})
    assert starts == expected, f"The job's starts by rank are {dict(starts)}, not {outcome.starts} each"
    if outcome.starts:
        assert run.marked("token")[0].startswith(hashlib.sha256(run.site.secret.encode()).hexdigest())
    if not outcome.repeats:
        assert max(Counter(run.marked("setups")).values(), default=0) <= 1, "Setup ran twice"
        assert len(run.cloud.history) == run.case.nodes, f"{len(run.cloud.history)} machines were launched"


def _no_machine_is_left(run, kept):
    left = [instance.state for instance in run.cloud.instances()]
    assert left == ["stopped"] * kept, f"The machines that are left: {left}"
    if not kept:
        assert not list(run.cloud.disks()), "A disk is left"
        keys = {instance.tags["sky-key"] for instance in run.cloud.history.values()}
        variables = [name for (name,) in run.site.postgres.rows("SELECT key FROM variable")]
        assert not [name for name in variables for key in keys if key in name], "A cluster's key is left"


def _no_output_is_lost(run, outcome):
    """What each rank last wrote is in the bucket or, after a failure, on a disk that was kept."""
    saved, outputs = run.site.store.objects(run.run_id), run.outputs()
    if outcome.colour == "success":
        assert len(outputs) == 6 * run.case.nodes, f"The job wrote only {sorted(outputs)}"
        for folder, prefix in FOLDERS.items():
            expected = _merged(run, folder, prefix)
            found = {key: content for key, content in saved.items() if key.startswith(f"{prefix}/")}
            if folder == "ckpt" and outcome.starts > 1:  # What an earlier attempt uploaded may stay.
                found = {key: found[key] for key in found.keys() & expected.keys()}
            _same_files(expected, found)
        return
    disks = [instance.machine for instance in run.cloud.instances()]
    lost = set()
    for (rank, path), content in outputs.items():
        folder, name = path.split("/")
        copies = [saved.get(f"{FOLDERS[folder]}/{place}") for place in (name, f"rank-{rank}/{name}")]
        files = [disk.path(f"{workdir}/{path}") for disk in disks for workdir in set(run.marked("folders"))]
        if content not in copies + [file.read_bytes() for file in files if file.exists()]:
            lost.add((rank, path))
    # A disk that the cloud destroyed takes one rank's model with it. Its checkpoints were up by then.
    excused = len({rank for rank, _ in lost}) <= outcome.lost and all("model/" in path for _, path in lost)
    assert excused, f"Lost, by rank and path: {sorted(lost)}"


def _merged(run, folder, prefix):
    """One folder of all ranks as one tree. Of those that share a name, the lowest rank keeps it."""
    tree = {}
    for (rank, path), content in sorted(run.outputs().items()):
        if path.startswith(f"{folder}/"):
            name = path.removeprefix(f"{folder}/")
            tree[f"{prefix}/rank-{rank}/{name}" if f"{prefix}/{name}" in tree else f"{prefix}/{name}"] = (
                content
            )
    return tree


def _same_files(expected, found):
    """A file's last bytes name the rank and the attempt that wrote it."""
    wrong = {
        name: found[name][INPUT_BYTES:] if name in found else "missing"
        for name in sorted(expected.keys() | found.keys())
        if expected.get(name) != found.get(name)
    }
    assert not wrong, f"These files are not what the job last wrote: {wrong}"


def _no_line_is_lost(run):
    """All lines of an attempt that came to its end, and an unbroken beginning of one that was cut short."""
    seen = defaultdict(set)
    for attempt, number in re.findall(r"line (\d+\.\d+)\.(\d+)\.", run.log("job")):
        seen[attempt].add(int(number))
    printed = dict(line.split() for line in run.marked("printed"))
    for rank, count in Counter(run.marked("starts")).items():
        for attempt in (f"{rank}.{start + 1}" for start in range(count)):
            last = int(printed.get(attempt) or max([20, *seen[attempt]]))
            missing = sorted(set(range(1, last + 1)) - seen[attempt])
            assert not missing, f"The log of attempt {attempt} lacks the lines {missing} of {last}"


def _no_secret(site, places):
    for secret in (site.secret, site.store.secret_access_key, "PRIVATE KEY"):
        for place, content in places.items():
            assert secret.encode() not in content, f"The secret {secret!r} is in {place}"
