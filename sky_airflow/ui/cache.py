"""What the clouds and the nodes last said. One thread asks them, and only while somebody looks."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cachetools import TTLCache

from sky_airflow import clouds
from sky_airflow.clouds.site import Site
from sky_airflow.lifecycle import nodes, notices, telemetry
from sky_airflow.lifecycle.reaper import known_places
from sky_airflow.operators.database_site import DatabaseSite
from sky_airflow.operators.site import DEFAULT_CONN_IDS
from sky_airflow.spec.cluster import Node
from sky_airflow.spec.errors import SkyError
from sky_airflow.spec.resources import Resources
from sky_airflow.transport.threads import in_thread
from sky_airflow.ui import database
from sky_airflow.ui.database import Summary

log = logging.getLogger(__name__)

#: The connection ids that differ from the default, by cloud.
Login = tuple[tuple[str, str | None], ...]

_NODES_AT_ONCE = 16


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    clouds: float = 30
    watched_nodes: float = 2
    tick: float = 0.25
    cloud_patience: float = 60
    node_patience: float = 10
    #: How long one request keeps the thread at work.
    attention: float = 30


class Place(NamedTuple):
    infra: str
    login: Login = ()


@dataclass(frozen=True)
class Survey:
    time: float = 0
    nodes: list[Node] = field(default_factory=list)
    problem: str | None = None
    #: What the clusters that are off hold, by id.
    notices: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """What a cluster's nodes said."""

    nodes: list[dict[str, Any]] = field(default_factory=list)
    jobs: list[dict[str, Any]] = field(default_factory=list)
    charts: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class LiveCluster:
    nodes: list[Node]
    login: Login
    seen: float
    reading: Reading
    notice: str | None = None

    @property
    def dag_id(self) -> str | None:
        return self.nodes[0].owner.get("dag_id")

    @property
    def awake(self) -> list[Node]:
        return [node for node in self.nodes if node.state == "running" and node.ready]


class Cache:
    """Its public methods return at once, in any thread. Only its own thread writes what they read."""

    def __init__(
        self, make_site: Callable[[Mapping[str, str | None]], Site] = DatabaseSite, pace: Pace | None = None
    ) -> None:
        self._make_site, self._pace = make_site, pace or Pace()
        # Sites are made anew now and then, to pick up edited connections.
        self._sites: TTLCache[Login, Site] = TTLCache(maxsize=100, ttl=600)
        self._configured: list[Place] | None = None
        self._problem: str | None = None
        self._surveys: dict[Place, Survey] = {}
        self._readings: dict[str, Reading] = {}
        self._removed: dict[str, float] = {}
        #: By cluster id: when it was last wanted, its provision's summary, and the places that this names.
        self._watched: dict[str, float] = {}
        self._expected: dict[str, tuple[float, Summary]] = {}
        self._hints: dict[str, tuple[float, list[Place]]] = {}
        self._asked = 0.0
        self._work: dict[Hashable, tuple[float, asyncio.Future[None]]] = {}
        self._turns = asyncio.Semaphore(_NODES_AT_ONCE)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._refreshing: Future[None] | None = None
        self._closed = asyncio.Event()
        self._lock = threading.RLock()

    def attend(self, provisions: Iterable[Summary] = (), watched: Iterable[str] = ()) -> None:
        """Somebody is looking, expects the clusters of `provisions`, and has the charts of `watched` open."""
        with self._lock:
            now = self._asked = time.time()
            for summary in provisions:
                _, known = self._expected.get(key := summary.facts["cluster_id"], (now, summary))
                self._expected[key] = now, known if known.time > summary.time else summary
            self._watched |= dict.fromkeys(watched, now)
            if not self._refreshing or self._refreshing.done():
                self._refreshing = self.submit(self._refresh())

    def submit(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        with self._lock:
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._serve, args=[self._loop], name="sky-page", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._closed.set)

    def clusters(self) -> dict[str, LiveCluster]:
        found: dict[str, LiveCluster] = {}
        for place, survey in sorted(self._surveys.copy().items(), key=lambda item: item[1].time):
            for key, own in nodes.by_cluster(survey.nodes).items():
                if survey.time > self._removed.get(key, 0):
                    found[key] = LiveCluster(
                        own,
                        place.login,
                        survey.time,
                        self._readings.get(key, Reading()),
                        survey.notices.get(key),
                    )
        return found

    def problems(self) -> list[str]:
        found = [self._problem, *(survey.problem for survey in self._surveys.copy().values())]
        return sorted(set(filter(None, found)))

    def refreshed(self) -> float | None:
        surveys = self._surveys.copy()
        if self._configured is None or not self._places() <= set(surveys):
            return None
        return min((survey.time for survey in surveys.values() if not survey.problem), default=self._asked)

    def has_looked_for(self, provision: Summary) -> bool:
        """Whether its cluster would be listed by now, if it still existed."""
        hinted, places = self._hints.get(provision.facts["cluster_id"], (0, []))
        surveys = [self._surveys.get(place, Survey()) for place in places]
        return hinted >= provision.time and all(survey.time > provision.time for survey in surveys)

    async def site(self, login: Login) -> Site:
        site = self._sites.get(login) or await in_thread(self._make_site, dict(login))
        return self._sites.setdefault(login, site)

    async def changed(self, cluster_id: str, removed: bool = False) -> None:
        """Ask again soon."""
        if removed:
            self._removed[cluster_id] = time.time()
        self._hurry(("nodes", cluster_id))
        for place, survey in self._surveys.items():
            if any(node.cluster_id == cluster_id for node in survey.nodes):
                self._hurry(place)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._closed.wait())

    async def _refresh(self) -> None:
        pace = self._pace
        while (cutoff := time.time() - pace.attention) < self._asked:
            with self._lock:
                self._watched = {key: when for key, when in self._watched.items() if when > cutoff}
                self._expected = {key: entry for key, entry in self._expected.items() if entry[0] > cutoff}
                expected = {key: summary for key, (_, summary) in self._expected.items()}
            self._every(pace.clouds, "settings", self._read_settings)
            for key, summary in expected.items():
                if self._hints.get(key, (0,))[0] != summary.time:
                    self._every(pace.watched_nodes, ("hint", key), self._follow_hint, summary)
            places, clusters = self._places(), self.clusters()
            for place in places:
                self._every(pace.clouds, place, self._survey, place)
            for key, cluster in clusters.items():
                watched = key in self._watched
                interval = pace.watched_nodes if watched else pace.clouds
                self._every(interval, ("nodes", key), self._read_nodes, key, cluster, watched)
            self._surveys = {place: survey for place, survey in self._surveys.items() if place in places}
            self._readings = {key: reading for key, reading in self._readings.items() if key in clusters}
            self._hints = {key: hint for key, hint in self._hints.items() if key in expected | clusters}
            await asyncio.sleep(pace.tick)

    def _places(self) -> set[Place]:
        hinted = (place for _, places in self._hints.copy().values() for place in places)
        return {*(self._configured or ()), *hinted}

    def _every(
        self, interval: float, key: Hashable, work: Callable[..., Awaitable[None]], *args: Any
    ) -> None:
        """Each piece of work goes at its own speed, so a slow one delays only its own next turn."""
        started, running = self._work.get(key, (0, None))
        if (not running or running.done()) and time.time() - started >= interval:
            self._work[key] = time.time(), asyncio.ensure_future(work(*args))

    def _hurry(self, key: Hashable) -> None:
        if key in self._work:
            self._work[key] = 0, self._work[key][1]

    async def _read_settings(self) -> None:
        try:
            places = await in_thread(known_places, await self.site(()))
            self._configured, self._problem = [Place(str(place.infra)) for place in places], None
        except Exception as error:
            self._configured, self._problem = self._configured or [], explain(error)
        stale = time.time() - 10 * self._pace.clouds
        self._work = {key: work for key, work in self._work.items() if work[0] > stale or not work[1].done()}

    async def _follow_hint(self, provision: Summary) -> None:
        """The cluster may be where the settings do not lead: in another account, or on a single host."""
        cloud, *rest = provision.facts["cluster"]["infra"].split("/")
        infras, login = ["/".join([cloud, *rest[:1]])], Login()
        if cloud in clouds.PUBLIC:
            infras.append(cloud)  # A recovery may have moved it to another region.
            conn_ids = await in_thread(database.conn_ids, provision)
            if conn_ids is None and time.time() - provision.time < self._pace.clouds:
                return  # The task is about to return them.
            if conn_ids and conn_ids[cloud] != DEFAULT_CONN_IDS[cloud]:
                login = ((cloud, conn_ids[cloud]),)
        places = [Place(infra, login) for infra in infras]
        self._hints[provision.facts["cluster_id"]] = provision.time, places
        for place in places:
            self._hurry(place)

    async def _survey(self, place: Place) -> None:
        started = time.time()
        try:
            async with asyncio.timeout(self._pace.cloud_patience):
                site = await self.site(place.login)
                found = await nodes.find(site, None, [Resources(place.infra)])
                off = {key: own for key, own in nodes.by_cluster(found).items() if own[0].state == "stopped"}
                told = {key: await in_thread(notices.stored, site, own) for key, own in off.items()}
            self._surveys[place] = Survey(started, found, notices=told)
        except Exception as error:
            # Its clusters most likely still exist, and still cost money.
            earlier = self._surveys.get(place, Survey())
            self._surveys[place] = replace(earlier, problem=f"{place.infra}: {explain(error)}")

    async def _read_nodes(self, key: str, cluster: LiveCluster, watched: bool) -> None:
        async def look() -> Reading:
            async with asyncio.timeout(self._pace.node_patience):
                said = await telemetry.look(await self.site(cluster.login), cluster.awake, charts=watched)
            return Reading(*(database.sendable(said[part]) for part in ("nodes", "jobs", "charts")))

        try:
            if not cluster.awake:
                self._readings[key] = Reading()
            elif watched:
                self._readings[key] = await look()
            else:
                async with self._turns:
                    self._readings[key] = await look()
        except Exception as error:
            self._readings[key] = replace(cluster.reading, nodes=[], problem=explain(error))


def explain(error: Exception) -> str:
    if isinstance(error, SkyError):
        return database.sendable(str(error))
    if isinstance(error, TimeoutError):
        return "There was no answer in time."
    # Nobody has vetted its text for secrets.
    log.error("The Sky page met an unexpected error.", exc_info=error)
    return f"Unexpected {type(error).__name__}. See the API server's log."
