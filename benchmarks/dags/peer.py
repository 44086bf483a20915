"""The work, from the stock operators with their defaults."""

from airflow.providers.sftp.operators.sftp import SFTPOperator
from airflow.providers.ssh.operators.ssh import SSHOperator
from airflow.providers.ssh.operators.ssh_remote_job import SSHRemoteJobOperator
from airflow.sdk import DAG, chain
from work import CODE, DOWNLOADS, HOST, JOB, REMOTE, SETUP

with DAG("peer", default_args={"ssh_conn_id": HOST}):
    work = f"{REMOTE}/work"
    chain(
        SSHOperator(task_id="provision", command=f"mkdir '{REMOTE}'"),
        SFTPOperator(task_id="upload", operation="put", local_filepath=CODE, remote_filepath=work),
        SSHOperator(task_id="setup", command=f"cd '{work}' && {SETUP}"),
        SSHRemoteJobOperator(task_id="job", command=f"cd '{work}' && {JOB}", remote_base_dir=REMOTE),
        SFTPOperator(
            task_id="save", operation="get", remote_filepath=f"{work}/out", local_filepath=DOWNLOADS
        ),
        SSHOperator(task_id="teardown", command=f"rm -r '{REMOTE}'"),
    )
