"""The DAG of `make demo`, for this Airflow to find."""

from sky_airflow.demo.dags.resnet_demo import dag

__all__ = ["dag"]
