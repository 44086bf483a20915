"""One history: from a seed to the choice of what happens next, and to its story."""

import contextlib
import random
import signal
import tempfile
import traceback
from pathlib import Path

from tests.histories import deployment
from tests.histories.plans import draw_plan, draw_setting, pick
from tests.histories.story import Story
from tests.histories.world import World

BROKE_OFF = "the history could not be played to its end"
_LIMIT_S = 120


class _Stuck(BaseException):
    """No Exception, which would only fail the task that is stuck."""


def play(seed, folder):
    """Returns its Story. `folder` may be shared by many histories."""
    dice, story = random.Random(seed), Story(seed)
    setting = draw_setting(dice)
    story.tell(f"backend: {setting.backend}", str(setting))
    story.tally[f"nodes: {setting.num_nodes}"] += 1
    (runner := folder / "runner").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
        world = World(Path(own).resolve(), setting, dice, story)
        with deployment.deployed(world.hall.folder, world.hall, runner), contextlib.closing(world):
            try:
                with _time_limit():
                    _unfold(world, dice)
            except (Exception, _Stuck):
                story.note([(BROKE_OFF, traceback.format_exc())])
    return story


def _unfold(world, dice):
    world.start_run(draw_plan(dice, "nightly", world.setting))
    surprises = pick(dice, {1: 2, 2: 3, 3: 3, 4: 2}) + world.setting.named
    while (steps := _steps(world)) or surprises:
        # Little can go wrong before a job has run, and most while one runs.
        chance = 0.6 if world.live_scripts() else 0.3 if world.scripts else 0.06
        if surprises and (not steps or dice.random() < chance):
            surprises -= 1
            if choices := _surprises(world, dice):
                pick(dice, choices)()
        else:
            dice.choice(steps)()
    if world.disks.existing:
        _try_to_remove(world, dice)


def _steps(world):
    """What happens by itself."""
    steps = [
        lambda run=run, ti=ti: world.advance(run, ti)
        for run in world.runs
        for ti in run.ready()
        if not world.is_held_up(ti)
    ]
    orphans = [script for script in world.live_scripts() if not script.is_awaited()]
    return steps + [lambda script=script: world.let_go(script) for script in orphans]


def _surprises(world, dice):
    """What people and clouds may do just now, with weights."""
    run, live, running = dice.choice(world.runs), world.live_scripts(), world.hall.running()
    is_over = run.state != "running"
    choices = {}
    if any(ti.try_number for ti in run.instances.values()):
        choices[lambda: _clear(world, dice, run)] = 4 if is_over else 1
    if world.setting.named and len(world.runs) < 3:
        choices[lambda: _start_another(world, dice)] = 12 if len(world.runs) == 1 else 2
    if not is_over:
        choices[lambda: world.time_out(run, kill=dice.random() < 0.6)] = 1.2
        choices[lambda: world.mark_failed(run)] = 0.5
        choices[lambda: world.edit(run.plan)] = 2
    if running:
        choices[lambda: _preempt(world, dice, run, dice.choice(running))] = 5 if live else 1.5
    if live:
        choices[lambda: world.let_go(dice.choice(live))] = 0.5
    elif world.disks.existing:
        choices[lambda: _reap(world, days_later=dice.random() < 0.7)] = 2
        choices[world.down] = 1.5
        choices[world.power_off] = 1 if running else 0
    return choices


def _clear(world, dice, run):
    weights = {"train": 4, "evaluate": 2, "save": 4, "teardown": 2, "setup": 0.5, "check": 1}
    task_id = pick(dice, {task: weight for task, weight in weights.items() if task in run.instances})
    if dice.random() < 0.6:
        world.edit(run.plan)
    is_broken = any(save != save.mended() for save in run.plan.saves.values())
    if is_broken and task_id == "save" and dice.random() < 0.7:
        world.mend(run)
    world.clear(run, task_id, downstream=task_id in ("check", "teardown") or dice.random() < 0.8)


def _start_another(world, dice):
    plans = {run.dag_id: run.plan for run in world.runs}
    dag_id = pick(dice, {"nightly": 3, "weekly": 1})
    if dag_id in plans and dice.random() < 0.8:
        world.edit(plans[dag_id])
    world.start_run(plans.get(dag_id) or draw_plan(dice, dag_id, world.setting))


def _preempt(world, dice, run, machine):
    if dice.random() < 0.3:
        world.edit(run.plan)
    world.preempt(machine)


def _reap(world, days_later):
    if world.hall.running():
        world.power_off()
    world.reap(days_later)


def _try_to_remove(world, dice):
    way = pick(dice, {"reap": 3, "down": 2, "fetch": 2})
    if way == "reap":
        return _reap(world, days_later=True)
    if way == "fetch" and deployment.HAS_FETCH:
        world.fetch()
    if world.disks.existing:
        world.down()


@contextlib.contextmanager
def _time_limit():
    def give_up(*_):
        raise _Stuck(f"It took over {_LIMIT_S} s.")

    before = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_LIMIT_S)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
