"""Errors, sorted by what the caller should do next."""

import difflib
from collections.abc import Iterable


class SkyError(Exception):
    """Something went wrong that another try may get past."""


class InputError(SkyError, ValueError):
    """Only a person can fix this, so another try is pointless."""


class Undefined(InputError):
    """A connection or a Variable is not there. Airflow says the same when a secrets backend is down."""


class LoginRefused(InputError):
    """The host is the right one but does not accept our credentials."""


class WrongHostKey(InputError):
    """The host is not known to be the right one."""


class Disconnected(SkyError):
    """A connection broke or could not be made. Connect again."""


class Unreachable(Disconnected):
    """Nothing answers at the address at all."""


class NodeLost(SkyError):
    """A machine, or the cluster's folder on it, is gone."""


class NodeStopped(SkyError):
    """A machine has powered off. Its disk is still there."""


class Unavailable(SkyError):
    """The machines cannot be had here just now. Try elsewhere, or later."""


class HostsDown(Unavailable):
    """A pool's hosts do not answer, which most often means that their address is wrong."""


class SourceChanged(SkyError):
    """A file changed while it was being copied. Copy again."""


class JobFailed(SkyError):
    """A job ended badly. Another try starts it afresh."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A sentence naming the choice closest to `word`, to append to an error; empty if none is close."""
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
