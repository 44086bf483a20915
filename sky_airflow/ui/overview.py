"""The overview: live clusters, and cost per DAG."""

import statistics
import time
from collections.abc import Iterable, Mapping

from sky_airflow.spec.cluster import overview
from sky_airflow.ui import database
from sky_airflow.ui.actions import Actions
from sky_airflow.ui.cache import Cache, LiveCluster
from sky_airflow.ui.database import Run, RunKey
from sky_airflow.ui.guards import Viewer
from sky_airflow.ui.ledger import Ledger, Life, total
from sky_airflow.ui.views import ClusterRow, DagCost, Overview, RunCost

COST_DAYS = 30
_RECENT_RUNS = 20
_BETWEEN_PHASES_S = 120


def overview_for(viewer: Viewer, cache: Cache, actions: Actions) -> Overview:
    now = time.time()
    summaries = database.cluster_summaries(since=now - COST_DAYS * 86400)
    ledger = Ledger(summaries, cache.clusters())
    cache.attend(ledger.not_removed)
    # A run that only used another's named cluster is listed too, with no cost.
    lives: dict[RunKey, list[Life]] = {(summary.dag_id, summary.run_id): [] for summary in summaries}
    for life in ledger.lives:
        lives.setdefault(life.owner, []).append(life)
    by_dag: dict[str, dict[str, list[Life]]] = {}
    for (dag_id, run_id), own in lives.items():
        if dag_id and viewer.may_read(dag_id):
            by_dag.setdefault(dag_id, {})[run_id] = own
    clusters = [cluster for cluster in ledger.live.values() if viewer.may_read(cluster.dag_id)]
    runs = database.runs({*lives, *map(owner_of, clusters)})
    rows = [cluster_row(cluster, runs, viewer) for cluster in clusters]
    dags = [_dag_cost(dag_id, own, runs) for dag_id, own in by_dag.items()]
    return Overview(
        now=now,
        refreshed=cache.refreshed(),
        problems=cache.problems() if viewer.readable or viewer.edits_all else [],
        clusters=sorted(rows, key=lambda row: -row.created),
        cost_days=COST_DAYS,
        dags=sorted(dags, key=lambda dag: (-(dag.cost_usd or 0), dag.dag_id)),
        actions=[order.action for order in actions.recent() if viewer.may_read(order.dag_id)],
    )


def owner_of(cluster: LiveCluster) -> RunKey:
    return cluster.dag_id or "", cluster.nodes[0].owner.get("run_id", "")


def cluster_row(cluster: LiveCluster, runs: Mapping[RunKey, Run], viewer: Viewer) -> ClusterRow:
    facts, run, usage = overview(cluster.nodes), runs.get(owner_of(cluster)), cluster.reading.nodes
    return ClusterRow(
        **facts,
        run_state=run.state if run else None,
        age_s=max(0, time.time() - facts["created"]),
        cpu=_mean(node["cpu"] for node in usage),
        gpu=_mean(node["gpu"] for node in usage),
        powers_off_at=min(filter(None, (node["powers_off_at"] for node in usage)), default=None),
        idle=facts["state"] == "running" and _is_idle(cluster, run),
        orphaned=not cluster.nodes[0].cluster_name and (not run or run.is_over),
        kept=facts["keep"],
        notice=cluster.notice,
        can_edit=viewer.may_edit(cluster.dag_id),
        problem=cluster.reading.problem,
    )


def _is_idle(cluster: LiveCluster, run: Run | None) -> bool:
    """The pause between two phases of a run is no cause for alarm."""
    usage = cluster.reading.nodes
    last_used = max([cluster.nodes[0].created, *(job["ended"] or 0 for job in cluster.reading.jobs)])
    pausing = run and not run.is_over and time.time() - last_used < _BETWEEN_PHASES_S
    return bool(usage) and not pausing and not any(node["busy"] for node in usage)


def _dag_cost(dag_id: str, lives: Mapping[str, list[Life]], runs: Mapping[RunKey, Run]) -> DagCost:
    costs = []
    for run_id, own in lives.items():
        state, started, ended = runs.get((dag_id, run_id), (None, None, None))
        cost, is_live = total(life.cost_usd for life in own), any(life.live for life in own)
        costs.append(
            RunCost(run_id=run_id, state=state, started=started, ended=ended, cost_usd=cost, live=is_live)
        )
    live = [life.live for own in lives.values() for life in own if life.live]
    nodes_on = [node for cluster in live for node in cluster.nodes if node.state != "stopped"]
    return DagCost(
        dag_id=dag_id,
        cost_usd=total(run.cost_usd for run in costs),
        usd_per_hour=total(node.usd_per_hour for node in nodes_on) or 0,
        live_clusters=len(live),
        num_runs=len(costs),
        runs=sorted(costs, key=lambda run: -(run.started or 0))[:_RECENT_RUNS],
    )


def _mean(percents: Iterable[float | None]) -> float | None:
    known = [percent for percent in percents if percent is not None]
    return round(statistics.fmean(known), 1) if known else None
