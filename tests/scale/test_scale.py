"""Ten times the usual size. These check that memory stays bounded, and print the times to compare."""

import asyncio
import logging
import resource
import time

import pytest

from sky_airflow.lifecycle.proof import judge
from tests.rig.processes import processes_with
from tests.rig.site import Driver, PlainSite


@pytest.fixture
def local(tmp_path):
    with Driver(PlainSite(tmp_path)) as driver:
        yield driver


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def test_a_gigabyte_of_log_arrives_whole_in_bounded_memory(local, monkeypatch):
    counted, logger = [0], logging.getLogger("sky_airflow.job")
    monkeypatch.setattr(logger, "info", lambda _, text: counted.append(counted.pop() + len(text) + 1))
    before = peak_mb()
    for megabytes in (100, 1000):
        counted[0], started = 0, time.monotonic()
        local.run(f"yes $(printf %099d 1) | head -c {megabytes}000000")
        print(f"{megabytes} MB of log: {time.monotonic() - started:.1f} s, peak {peak_mb():.0f} MB")
        assert counted == [megabytes * 1_000_000]
    assert peak_mb() - before < 100


def bytes_read(driver):
    """By the node's agent, which gives the proof."""
    (agent,) = (each for each in processes_with("HOME", driver.home()) if each.cmdline()[-1] == "agent")
    return agent.io_counters().read_chars


@pytest.mark.parametrize(("count", "size"), [(100_000, 10_000), (4, 500_000_000)])
def test_proof_reads_no_saved_file_again(local, tmp_path, count, size):
    make = f"import os\nfor n in range({count}): open(f'model/{{n}}', 'wb').write(os.urandom({size}))"
    output = {"sync": "save", "task": "save", "path": "model"}
    local.run('mkdir model; python3 -c "$MAKE"', envs={"MAKE": make}, outputs=[output])
    local.sync("model", tmp_path / "saved")
    before, started = bytes_read(local), time.monotonic()
    assert not asyncio.run(judge(local.attempt(), local.cluster.nodes))
    read = bytes_read(local) - before
    print(f"Proof for {count} files of {size} bytes: {time.monotonic() - started:.2f} s, {read} bytes read")
    assert read < 1_000_000 + 1000 * count


def test_a_working_folder_of_100_000_files(local, tmp_path):
    before = peak_mb()
    for count in (10_000, 100_000):
        folder = tmp_path / str(count)
        for number in range(count):
            (folder / f"{count}-{number // 100}").mkdir(parents=True, exist_ok=True)
            (folder / f"{count}-{number // 100}" / f"{number}.py").write_text(f"number = {number}\n")
        for which in ("first", "second"):
            started = time.monotonic()
            local.set_up(workdir=folder)
            print(f"{count} files, {which} sync: {time.monotonic() - started:.1f} s, peak {peak_mb():.0f} MB")
        assert sum(1 for _ in local.workdir().rglob("*.py")) == count
    assert peak_mb() - before < 400
