"""Random histories of DAG runs, played through the real operators and judged from the outside.

    python -m tests.histories --count 2000
    python -m tests.histories --replay 17

`outputs`, `code` and `failures` are the oracle. They, and what they import, know nothing of sky_airflow.
"""
