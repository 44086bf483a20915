"""Takes cases from their trigger to their verdict, many at a time."""

import contextlib
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor, wait

from tests.faults import checks
from tests.faults.plan import OUTAGES
from tests.faults.run import Run, patiently
from tests.rig.airflow import FINISHED


def play_all(site, cases, at_once):
    """Returns whether each case passed. Outages come last, so that they hit no run but their own."""
    pool = ThreadPoolExecutor(at_once)
    try:
        alone = [case for case in cases if case.fault not in OUTAGES]
        verdicts = [pool.submit(_play, site, case, case.fault.strike) for case in alone]
        earlier = list(verdicts)
        for fault in dict.fromkeys(case.fault for case in cases if case.fault in OUTAGES):
            earlier = _wave(site, pool, [case for case in cases if case.fault is fault], earlier)
            verdicts += earlier
        return [verdict.result() for verdict in verdicts]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _wave(site, pool, cases, earlier):
    """Its runs go to their moments while the earlier ones finish. Then the outage strikes once."""
    held, outage = [], Future()

    def await_outage(run):
        held.append(run)
        outage.result()

    verdicts = [pool.submit(_play, site, case, await_outage) for case in cases]
    try:
        wait(earlier)
        while len(held) + sum(verdict.done() for verdict in verdicts) < len(cases):
            time.sleep(0.5)
        outage.set_result(cases[0].fault.strike(site, held))
    except BaseException as error:
        outage.set_exception(error)
        if not isinstance(error, Exception):
            raise
    return verdicts


def _play(site, case, strike):
    run, began = Run(site, case), time.monotonic()
    try:
        with run:
            try:
                _see_through(run, strike)
            except Exception as error:
                with contextlib.suppress(Exception):
                    error.add_note(f"{run.run_id}: {run.states()}\n{run.errors('*')}")
                raise
    except Exception as error:
        told = (
            traceback.format_exception_only
            if isinstance(error, AssertionError)
            else traceback.format_exception
        )
        details = "".join(told(error)).strip().replace("\n", "\n       ")
        _say(f"FAIL {case}\n       {details}")
        return False
    outcome = case.outcome
    colour = "green" if outcome.colour == "success" else "red"
    machines = "off and kept" if outcome.kept else "gone"
    took = time.monotonic() - began
    _say(f"ok   {case}: {colour}, job starts {outcome.starts}, machines {machines}, {took:.0f} s")
    return True


def _see_through(run, strike):
    run.case.fault.begin(run)
    run.settle()
    checks.no_secret_in_flight(run)
    strike(run)
    # A step that the fault should end stays held, or it would end by itself.
    if run.case.outcome.colour == "success":
        run.release()
    if run.moment != "teardown":
        patiently(lambda: run.is_at("teardown") or run.state() in FINISHED, "teardown to begin")
        checks.no_orphans(run)
    run.release("teardown")
    checks.aftermath(run)
    run.case.fault.afterwards(run)


_saying = threading.Lock()


def _say(text):
    with _saying:
        print(text, flush=True)
