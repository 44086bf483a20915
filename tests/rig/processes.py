"""Finding the processes that a test caused, however they detached themselves."""

import contextlib
import os

import psutil


def processes_with(variable, folder):
    """The live processes that were started with `variable` set to `folder`, or to a path in it."""
    return [
        process
        for process in psutil.process_iter(["environ", "name"])
        if f"{(process.info['environ'] or {}).get(variable)}/".startswith(f"{folder}/")
        and process.pid != os.getpid()
    ]


def processes_naming(text):
    """The live processes with `text` in their arguments or in the path of their current folder."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if text in f"{process.info['cmdline']} {process.info['cwd']}"
    ]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
