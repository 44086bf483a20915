"""Keeping what a task logged while it was deferred, when it defers again."""

import contextlib
import re
import time
from pathlib import Path
from typing import Any

import jinja2
from airflow.sdk import conf


def set_aside(context: Any) -> None:
    """A triggerer has one log file for each try, and empties it whenever that try comes back to it.

    Airflow shows every file whose name begins like the try's own. Remote logs are appended to.
    """
    with contextlib.suppress(OSError, TypeError, jinja2.TemplateError):  # No log is worth a failed task.
        name = jinja2.Template(conf.get_mandatory_value("logging", "log_filename_template")).render(context)
        own = Path(conf.get_mandatory_value("logging", "base_log_folder"), name).expanduser()
        for file in list(own.parent.iterdir()):
            if re.fullmatch(re.escape(own.name) + r"\.trigger\.[^.]+\.log", file.name):
                file.rename(file.with_suffix(f".{time.time_ns()}.log"))
