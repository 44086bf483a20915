"""As many tasks as each side has, which do nothing."""

from airflow.sdk import DAG, chain, task


@task
def nothing():
    """Unlike an EmptyOperator, which the scheduler marks as done by itself, this runs."""


with DAG("nothing_6"):
    chain(*(nothing() for _ in range(6)))
