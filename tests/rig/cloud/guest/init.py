"""A machine's first process. Reads its orders from standard input, and ends when that closes."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import cloud_init
import mounts
from exits import POWERED_OFF, REBOOTING
from services import Refused, Services

#: How long processes have between SIGTERM and the end.
GRACE_S = 5
CONTROL = "/run/guest/control"


def main():
    assert os.getpid() == 1, "This signals every process, so it runs only in a pid namespace of its own"
    orders = json.loads(sys.stdin.readline())
    mounts.enter(orders)
    socket.sethostname(orders["hostname"])
    Path("/run/guest/gpus").write_text(json.dumps(orders["gpus"]))
    signal.signal(signal.SIGUSR1, tell_all_to_stop)
    # The work is done in a child, so that reaping orphans takes no exit status from it.
    manager = os.fork()
    if not manager:
        Manager(orders).run()
    while (ended := os.wait())[0] != manager:
        pass
    os._exit(os.waitstatus_to_exitcode(ended[1]))


def tell_all_to_stop(*_):
    """As under systemd, the signal comes from the first process."""
    os.kill(-1, signal.SIGTERM)
    os.kill(-1, signal.SIGCONT)


class Manager:
    def __init__(self, orders):
        self.orders = orders
        self.services = Services(orders["sshd"])
        self.shutting_down = threading.Lock()

    def run(self):
        threading.excepthook = self.break_down
        signal.signal(signal.SIGTERM, lambda *_: None)
        control = socket.create_server(CONTROL, family=socket.AF_UNIX)
        os.chmod(CONTROL, 0o600)
        in_background(self.serve, control)
        in_background(cloud_init.boot, self.orders, self.services)
        while sys.stdin.readline():
            in_background(self.shut_down, POWERED_OFF)
        os._exit(0)

    def break_down(self, failure):
        if not self.shutting_down.locked():
            traceback.print_exception(failure.exc_value)
            os._exit(1)

    def serve(self, control):
        while True:
            in_background(self.answer, control.accept()[0])

    def answer(self, client):
        """Does one systemctl command, and replies with its error, if any."""
        with client, contextlib.suppress(ConnectionError):
            arguments = json.loads(client.makefile().readline())
            words = [word for word in arguments if word != "--no-block"]
            if words in (["poweroff"], ["reboot"]):
                client.close()
                self.shut_down(POWERED_OFF if words == ["poweroff"] else REBOOTING)
                return
            try:
                self.services.systemctl(arguments)
            except Refused as error:
                print(f"systemctl {' '.join(arguments)}: {error}")
                client.sendall(str(error).encode())

    def shut_down(self, status):
        if not self.shutting_down.acquire(blocking=False):
            return
        self.services.close()
        time.sleep(0.05)  # Lets the command that asked for it return.
        os.kill(1, signal.SIGUSR1)
        deadline = time.monotonic() + GRACE_S
        while sum(name.isdigit() for name in os.listdir("/proc")) > 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        os._exit(status)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main()
