"""A secret reaches the job and nothing else."""

import secrets

from cryptography.fernet import Fernet
from sqlalchemy import NullPool, create_engine, inspect

from tests.rig.airflow import poll
from tests.rig.processes import processes_naming
from tests.scheduler.run import WAIT

# Shows the secret to the worker, to the trigger, and to the error that quotes the last lines.
CARELESS = f"""
echo "$TOKEN" > "$MARKS/received"
echo "early $((1 + 1)) $TOKEN"
until [ -e "$MARKS/deferred" ]; do sleep 0.2; done
echo "late $((1 + 1)) $TOKEN"
{WAIT}
echo "{{\\"echo\\": \\"$TOKEN\\"}}" > "$SKY_RESULT"
"""


def places_with(site, secret):
    logs = [file for file in site.airflow.home.rglob("*.log") if secret.encode() in file.read_bytes()]
    return [*processes_naming(secret), *logs, *(row for row in database_rows(site) if secret in row)]


def database_rows(site):
    """Every row but the Variables, which includes XCom, rendered fields and the task state store."""
    env = site.airflow.env
    address = env.get("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", f"sqlite:///{site.airflow.home}/airflow.db")
    with create_engine(address, poolclass=NullPool).connect() as database:
        for table in set(inspect(database).get_table_names()) - {"variable"}:
            yield from (
                f"{table}: {tuple(row)}" for row in database.exec_driver_sql(f'SELECT * FROM "{table}"')
            )
        fernet = Fernet(env["AIRFLOW__CORE__FERNET_KEY"])
        for (arguments,) in database.exec_driver_sql("SELECT kwargs FROM trigger"):
            yield f"trigger: {arguments if arguments.startswith('{') else fernet.decrypt(arguments)}"


def test_a_secret_reaches_the_job_and_is_shown_nowhere(site):
    secret = secrets.token_hex(16)
    # Airflow would mask the value by itself if the Variable's name looked sensitive.
    site.airflow.api("POST", "/variables", json={"key": "plain_name", "value": secret})
    passing, failing = runs = [
        site.trigger("secret_local", CARELESS),
        site.trigger("secret_ssh", CARELESS + "exit 1"),
    ]
    for run in runs:
        run.wait_for("job", "deferred")
        run.release("deferred")
        poll(lambda run=run: "late 2" in run.log("job"), "the trigger to log the job's line")
        assert "early 2" in run.log("job")
        assert run.marked("received") == [secret]
    while_running = places_with(site, secret)

    for run in runs:
        run.release()
    passing.assert_ends("success")
    failing.assert_ends("failed")
    assert "late 2" in failing.errors("job")
    assert while_running == []
    assert places_with(site, secret) == []
    assert places_with(site, site.hosts["host1"].private_key.splitlines()[3]) == []
