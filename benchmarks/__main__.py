"""Runs the rows, us and the peer in turn, and records them."""

import argparse
import compileall
import itertools
import json
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.rows import Row
from tests.rig.cloud import isolation

HERE = Path(__file__).parent
MODULES = ("jobs", "folders", "authoring", "scheduler", "watching", "buckets", "ui", "wide")
LINE = "{:<30}{:>18}{:>18}{:>8}{:>8}  {}"


def main():
    isolation.leave_real_network()  # First, while there is only one thread.
    compileall.compile_dir(
        HERE.parent / "sky_airflow", quiet=1
    )  # As installing it would, and did for the peers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped then too.
    with tempfile.TemporaryDirectory(prefix="sky-bench-") as folder:
        isolate_environment(Path(folder))
        rows, repeat = parse_arguments()
        if isolation.obstacle:
            print(f"Running on the real network's loopback: {isolation.obstacle}")
        print(LINE.format("row", "ours", "peer", "ratio", "target", ""), flush=True)
        machine, broken = describe_machine(), []
        for open_rig, neighbours in itertools.groupby(rows, lambda row: row.rig):
            with tempfile.TemporaryDirectory(dir=folder) as place, open_rig(Path(place)) as rig:
                for row in neighbours:
                    try:
                        report(row, measure(row, rig, repeat), machine)
                    except Exception:
                        traceback.print_exc()
                        broken.append(row.name)
    if broken:
        sys.exit(f"These rows could not be measured: {', '.join(broken)}")


def isolate_environment(folder):
    """Airflow and the cloud SDKs read their environment on import."""
    for name in [name for name in os.environ if name.startswith(("AIRFLOW", "AWS_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.update(
        AIRFLOW_HOME=str(folder / "airflow"),
        AIRFLOW__CORE__LOAD_EXAMPLES="False",
        AIRFLOW__LOGGING__LOGGING_LEVEL="WARNING",  # EmbeddedAirflow does not inherit it.
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        DO_NOT_TRACK="1",
        SCARF_ANALYTICS="false",
        PATH=os.pathsep.join([str(HERE.parent / ".tools/bin"), os.environ["PATH"]]),
    )


def parse_arguments():
    modules = [import_module(f"benchmarks.{name}") for name in MODULES]
    rows = {row.name: row for module in modules for row in vars(module).values() if isinstance(row, Row)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", default=",".join(rows), help=f"with commas between: {', '.join(rows)}")
    parser.add_argument("--repeat", type=int, default=5, help="runs to take the median of (default: 5)")
    arguments = parser.parse_args()
    wanted = arguments.rows.split(",")
    if unknown := [name for name in wanted if name not in rows]:
        parser.error(f"There is no row {unknown[0]!r}. Choose from {', '.join(rows)}.")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1.")
    return [row for row in rows.values() if row.name in wanted], arguments.repeat


def measure(row, rig, repeat):
    started, load, runs = time.monotonic(), os.getloadavg()[0], {}
    with row.sides(rig) as pair:
        sides = {name: side for name, side in zip(("ours", "peer"), pair, strict=True) if side}
        if row.warm_up:
            for side in sides.values():
                side(-1)
        for number in range(1 if row.once else repeat):
            for name, side in sides.items():
                run = side(number)
                runs.setdefault(name, []).append(run if isinstance(run, dict) else {"value": run})
    medians = {name: round(statistics.median(run["value"] for run in own), 4) for name, own in runs.items()}
    return {"medians": medians, "runs": runs, "load_before": load, "took_s": time.monotonic() - started}


def report(row, figures, machine):
    medians = figures["medians"]
    ours, peer = medians["ours"], medians.get("peer")
    ratio = ours / peer if peer else None
    met = "" if not row.at_most else "met" if ours <= row.at_most * peer else "NOT MET"
    shown = ["-" if figure is None else f"{figure:.6g} {row.unit}" for figure in (ours, peer)]
    ratios = ["-" if figure is None else f"{figure:.3f}" for figure in (ratio, row.at_most)]
    print(LINE.format(row.name, *shown, *ratios, met), flush=True)
    if row.at_most:
        update(HERE / "results.json", row.name, medians)
    about = {"method": row.method, "peer": row.peer, "unit": row.unit, "at_most": row.at_most}
    date = datetime.now(UTC).isoformat(timespec="seconds")
    update(HERE / "details.json", row.name, {**about, **figures, "date": date, **machine})


def update(file, name, entry):
    earlier = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps({**earlier, name: entry}, indent=2) + "\n")


if __name__ == "__main__":
    main()
