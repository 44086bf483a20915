"""Faults that hit one run: its machines, its cloud, its store, or its tasks."""

import contextlib
import functools
import itertools
import signal
import socket
import time

import psutil

from tests.faults import checks
from tests.faults.run import Run, patiently, processes_on
from tests.rig.processes import kill

KEY_LIFE_S = 100


def cut_ssh(run):
    with _sshd_set_to(run, "Port 2222"):
        run.release()
        time.sleep(120)


def silence_ssh(run):
    """The connections that are open never answer again, and never close."""
    machine = run.victim().machine
    for session in patiently(lambda: _sshd(machine)[1], "an open connection", 60):
        with contextlib.suppress(psutil.NoSuchProcess):
            session.suspend()


def crowd_sshd(run):
    """It lets one connection log in at a time, and for 20 seconds that one is somebody else's."""
    machine = run.victim().machine
    with _sshd_set_to(run, "MaxStartups 1", for_good=True), socket.create_connection((machine.public_ip, 22)):
        run.release()
        time.sleep(20)


def kill_runner(run):
    runners = [
        process
        for process in processes_on(run.victim().machine)
        if "supervisor" in str(process.info["cmdline"])
    ]
    assert runners, "No runner is at work"
    kill(runners)


def reboot(run):
    run.victim().machine.reboot()


def preempt(run):
    """The step is held until the machine has gone, or it might finish while the machine shuts down."""
    victim = run.victim()
    run.cloud.preempt(victim)
    patiently(lambda: victim.state == "gone", "the machine to go", 60)


def shrink_disk(run):
    """Puts the login's home, with all the runner's files and the working folder, on 16 MB of memory."""
    run.hold("provision")
    run.trigger()
    run.reach("provision")
    run.victim().machine.run(
        "mount -t tmpfs -o size=16m tmpfs /mnt && cp -a /home/ubuntu/. /mnt && mount --bind /mnt /home/ubuntu"
    )
    run.release("provision")


def fill_disk(run):
    """It stays full through teardown."""
    machine = run.victim().machine
    if run.task == "job":  # An upload under way holds scratch copies, and would free their room afterwards.
        patiently(lambda: "ckpt/shared" in run.site.store.objects(run.run_id), "the first upload", 120)
    machine.run("mountpoint /home/ubuntu && ! head -c 17M /dev/zero > /home/ubuntu/filler")
    run.release()
    run.reach("teardown")
    # Unlike a disk, memory is lost when teardown stops the machine.
    machine.run("mkdir /run/real && mount --bind /home /run/real && cp -a /home/ubuntu /run/real")


def upset_cloud(answer, run):
    """From now on, the first call of each operation gets this answer, and so does every third."""
    counts = {}
    run.cloud.on_call = lambda name, _: (
        None if next(counts.setdefault(name, itertools.count())) % 3 else answer
    )


throttle, fail_calls, lose_replies = (
    functools.partial(upset_cloud, answer) for answer in ("throttle", "server_error", "lost_reply")
)


def cut_store(run):
    for gate in run.gates.values():
        gate.cut()
    run.release()
    time.sleep(20)
    for gate in run.gates.values():
        gate.restore()


def shorten_keys(run):
    run.gates["ckpt"].key_life_s = KEY_LIFE_S
    run.trigger()


def outlast_keys(run):
    """The job's last checkpoint is written after the keys that it began with have expired."""
    time.sleep(max(0, max(run.gates["ckpt"].expiries.values()) + 5 - time.time()))


def clear(run):
    """The new attempt is held too, so that the old one cannot simply run to its end."""

    def restarted():
        query = "SELECT try_number, state FROM task_instance WHERE run_id = %s AND task_id = %s"
        tries = run.site.postgres.rows(query, run.run_id, run.task)
        return any(number > 1 and state in ("running", "deferred") for number, state in tries)

    run.clear(run.task)
    patiently(restarted, "a new try")
    if run.task == "job":
        patiently(lambda: len(run.marked("starts")) == 2 * run.case.nodes, "a new attempt", 120)


def fail_task(run):
    run.mark_task_failed(run.task)


def fail_run(run):
    run.mark_failed()


def let_time_run_out(run):
    """The DAG has the limit."""


def answer_sigterm(run):
    """The job prints its last lines while it is being cancelled."""
    (run.marks / "answer-sigterm").touch()
    run.trigger()


def outlast_run(run):
    """Ages the run by an hour. Airflow skips teardown, so the machines must power themselves off."""
    query = "UPDATE dag_run SET start_date = start_date - interval '1 hour' WHERE run_id = %s RETURNING 1"
    run.site.postgres.rows(query, run.run_id)
    run.wait()
    patiently(lambda: all(each.state == "stopped" for each in run.cloud.instances()), "the power-off", 180)
    if run.moment == "job":
        assert len(run.marked("printed")) == run.case.nodes, "The job had no chance to print its last lines"


def pause(run):
    run.airflow.api("PATCH", f"/dags/{run.dag_id}", json={"is_paused": True})
    try:
        run.release()
        time.sleep(30)
        assert not run.is_at("teardown"), "The pause held nothing back"
    finally:
        run.airflow.api("PATCH", f"/dags/{run.dag_id}", json={"is_paused": False})


def race(run):
    """A second run asks for the same name, and both jobs run on one cluster.

    After a race to launch, both teardowns start at once. Otherwise the first run ends before the second does.
    """
    rival = run.stack.enter_context(Run(run.site, run.case, rival=run))
    rival.trigger()
    rival.settle()
    for each in (run, rival):
        each.release()
    for each in (run, rival):
        each.reach("teardown")
    assert len(run.cloud.instances()) == run.case.nodes, "There are two clusters of one name"
    assert not set(run.marked("folders")) & set(rival.marked("folders")), "The runs shared a working folder"
    checks.no_orphans(run)
    run.release("teardown")
    if run.moment != "launch":
        run.wait()
        states = [instance.state for instance in run.cloud.instances()]
        assert states == ["running"] * run.case.nodes, f"The second run's machines are {states}"
    rival.release("teardown")
    run.wait()
    checks.aftermath(rival)


def _sshd(machine):
    """Its listener, and the processes that serve connections."""
    found = [process for process in processes_on(machine) if process.info["name"].startswith("sshd")]
    listener = min(
        (each for each in found if "[listener]" in str(each.info["cmdline"])),
        key=lambda each: each.create_time(),
    )
    return listener, [process for process in found if process is not listener]


@contextlib.contextmanager
def _sshd_set_to(run, setting, for_good=False):
    """Also drops the connections that are open."""
    machine = run.victim().machine
    listener, sessions = _sshd(machine)
    file = machine.path("/etc/ssh/sshd_config.d/00-fault.conf")
    file.write_text(f"{setting}\n")
    listener.send_signal(signal.SIGHUP)
    time.sleep(2)
    kill(sessions)
    yield
    if not for_good and listener.is_running():
        file.unlink()
        listener.send_signal(signal.SIGHUP)
