"""The page's JSON. Addresses are relative to `<base_url>/sky/`, which serves static/index.html.

    GET  api/clusters                                         -> Overview
    GET  api/run?dag=<dag_id>&run=<run_id>                    -> RunView
    POST api/clusters/<cluster id>/teardown  {"force": false} -> 202, Action
    POST api/clusters/<cluster id>/cancel    {"job_id": "…"}  -> 202, Action
    GET  <path>                                               -> the file static/<path>

Every route needs Airflow's login, as a cookie or a bearer token, and a POST also needs the header
`X-Sky-Request: 1`. A refusal is {"detail": "a sentence"} with 401 (log in), 403 (not allowed), 404 or 409.
The Content-Security-Policy allows only our own files and `data:` images: no inline script or style.

Times are seconds since the epoch. A cost or price of None is unknown. Any text may come from a job.
"""

from typing import Any, Literal

from pydantic import BaseModel

Kind = Literal["provision", "setup", "run", "sync", "teardown"]


class Action(BaseModel):
    """A cancellation or teardown. Later replies list it, until ten minutes after it has ended."""

    id: str
    kind: Literal["cancel", "teardown"]
    cluster_id: str
    cluster_name: str
    job_id: str | None = None
    state: Literal["running", "done", "failed"] = "running"
    #: What it is doing, what it did, or why it failed.
    message: str
    started: float
    ended: float | None = None


class ClusterRow(BaseModel):
    id: str
    name: str
    #: "gone" appears only in a run's view.
    state: Literal["pending", "running", "stopped", "gone"]
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    #: The DAG run's state, or None if there is no such run any more.
    run_state: str | None = None
    #: Such as "aws/us-east-1/us-east-1a".
    infra: str
    #: Such as "2 x g6.xlarge spot, L4:1".
    hardware: str
    num_nodes: int
    created: float
    age_s: float
    usd_per_hour: float | None = None
    cost_usd: float | None = None
    #: Percent, averaged over the nodes. None without a GPU or without an answer.
    cpu: float | None = None
    gpu: float | None = None
    powers_off_at: float | None = None
    #: It is on, and no node is busy.
    idle: bool = False
    #: It has no name, and its run has ended or is gone.
    orphaned: bool = False
    #: It holds the only copy of an output.
    kept: bool = False
    #: What it holds while it is off, until when, and the command that fetches it.
    notice: str | None = None
    can_edit: bool = False
    #: Why its nodes could not be asked.
    problem: str | None = None


class RunCost(BaseModel):
    run_id: str
    state: str | None
    started: float | None
    ended: float | None
    cost_usd: float | None
    #: One of its clusters still exists.
    live: bool


class DagCost(BaseModel):
    dag_id: str
    #: Of the runs whose cost is known, within `Overview.cost_days`.
    cost_usd: float | None
    #: Of its machines that are on now.
    usd_per_hour: float
    live_clusters: int
    num_runs: int
    #: The latest twenty, newest first.
    runs: list[RunCost]


class Overview(BaseModel):
    now: float
    #: None until every place has answered or failed once, so the list may still grow.
    refreshed: float | None
    problems: list[str]
    #: Newest first.
    clusters: list[ClusterRow]
    cost_days: int
    #: Dearest first.
    dags: list[DagCost]
    actions: list[Action]


class Phase(BaseModel):
    task_id: str
    map_index: int
    kind: Kind
    #: Airflow's state of the task instance, or None if it has not been scheduled.
    state: str | None
    try_number: int
    started: float | None
    ended: float | None
    cluster_id: str | None = None
    error: str | None = None


class NodeRow(BaseModel):
    rank: int
    state: Literal["pending", "running", "stopped", "gone"]
    #: The machine's id, or the host.
    name: str
    infra: str
    instance_type: str | None
    spot: bool
    cpus: float
    memory_gb: float
    #: Such as "L4:1", or None.
    gpus: str | None
    # The rest is known only while it answers.
    cpu: float | None = None
    memory_used_gb: float | None = None
    gpu: float | None = None
    busy: bool | None = None
    powers_off_at: float | None = None


class RunCluster(ClusterRow):
    nodes: list[NodeRow]


class SystemSeries(BaseModel):
    rank: int
    t: list[float]
    cpu: list[float | None] = []
    memory_gb: list[float | None] = []
    gpu: list[float | None] = []
    gpu_memory_gb: list[float | None] = []


class Metric(BaseModel):
    x: list[float | None]
    y: list[float | None]


class Charts(BaseModel):
    system: list[SystemSeries] = []
    metrics: dict[str, Metric] = {}
    #: What the metrics' x counts.
    x: str = "step"


class Job(BaseModel):
    id: str
    cluster_id: str | None
    #: A user's job is "run". The queue also shows the others, such as "setup".
    kind: str = "run"
    task_id: str | None = None
    map_index: int | None = None
    #: queued, starting, running, finishing, succeeded, failed, cancelled, timed_out, lost or detached.
    state: str
    exit_code: int | None = None
    #: For each node.
    gpus: float | None = None
    submitted: float | None = None
    started: float | None = None
    ended: float | None = None
    duration_s: float | None = None
    result: Any = None
    charts: Charts | None = None
    can_cancel: bool = False


class Recovery(BaseModel):
    task_id: str
    #: Where the machines were lost.
    place: str | None
    ranks: list[int]
    time: float


class Transfer(BaseModel):
    task_id: str
    map_index: int
    state: str | None
    source: str | None = None
    destination: str | None = None
    files: int | None = None
    bytes_sent: int | None = None
    duration_s: float | None = None


class Failure(BaseModel):
    task_id: str
    map_index: int
    message: str


class RunView(BaseModel):
    now: float
    dag_id: str
    run_id: str
    #: queued, running, success or failed.
    state: str
    started: float | None
    ended: float | None
    #: The run or one of its clusters is still going, so it is worth asking again in two seconds.
    live: bool
    can_edit: bool
    cost_usd: float | None
    #: In the order in which they started, and those that have not last.
    phases: list[Phase]
    clusters: list[RunCluster]
    #: This run's, oldest first.
    jobs: list[Job]
    recoveries: list[Recovery]
    transfers: list[Transfer]
    errors: list[Failure]
    problems: list[str]
    actions: list[Action]


class TeardownOrder(BaseModel):
    #: Wait for no job and keep no output.
    force: bool


class CancelOrder(BaseModel):
    job_id: str
