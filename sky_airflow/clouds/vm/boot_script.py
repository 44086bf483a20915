"""What a machine is told before we first reach it."""

import base64
import gzip
from pathlib import Path

from sky_airflow.clouds.provider import LOGIN, Boot
from sky_airflow.runner import watchdog
from sky_airflow.spec.cluster import Request
from sky_airflow.transport.keys import Key

_SCRIPT = """#!/bin/sh
mkdir -p {folder} /usr/local/sbin /etc/systemd/system /etc/tmpfiles.d
echo 'd /tmp 1777 root root -' > /etc/tmpfiles.d/tmp.conf
(echo '#!/usr/bin/python3 -I'; echo {source} | base64 -d | gzip -d) > {program}
chmod 755 {program}
cat > /etc/systemd/system/sky-watchdog.service <<END
[Unit]
Description=Powers this machine off when its cluster is idle or too old
[Service]
ExecStart={program} {user} {idle_s:.0f} {lifetime_s:.0f}
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
END
[ -d /etc/apt/apt.conf.d ] && echo 'DPkg::Lock::Timeout "600";' > /etc/apt/apt.conf.d/90sky-airflow
(umask 0; touch {folder}/peers {folder}/busy)
systemctl daemon-reload
systemctl enable sky-watchdog.service
systemctl start --no-block sky-watchdog.service
"""


def boot_script(request: Request) -> str:
    """Arms the watchdog, so that even a machine that Airflow never reaches powers off.

    It also keeps Ubuntu from emptying /tmp at boot, since an output may wait there on a stopped machine.
    """
    return _SCRIPT.format(
        folder=watchdog.FOLDER,
        program=watchdog.PROGRAM,
        source=base64.b64encode(gzip.compress(Path(watchdog.__file__).read_bytes(), mtime=0)).decode(),
        user=LOGIN,
        idle_s=request.idle_timeout_s or 0,
        lifetime_s=request.max_lifetime_s or 0,
    )


def first_boot(key: Key, script: str = "") -> Boot:
    host_key = key.derive("first host key")
    return Boot(key.public, host_key.private, host_key.public, script)


def lasting_host_key(key: Key) -> Key:
    return key.derive("host key")
