"""The oracle for tasks that must pass. Without it, a product that never ran anything would break no rule."""

NEEDLESS = "a task failed for no reason"


def needless(run, ti, scripts, outputs):
    """It holds only while every machine that the history has had is still there."""
    if ti.error and _had_to_pass(run, ti, scripts, outputs):
        yield NEEDLESS, f"{ti.task_id} of {run.run_id}: {ti.error}"


def _had_to_pass(run, ti, scripts, outputs):
    own = [script for script in scripts if script.run is run]
    if ti.task_id in run.plan.jobs:
        last = [script for script in own if script.task == ti.task_id][-1:]
        return "exit code 1" not in str(ti.error) or not last or last[0].failing is None
    if save := run.plan.saves.get(ti.task_id):
        since = scripts[scripts.index(own[0]) :] if own else scripts
        # Once the run has been over, another may have been given its folder.
        has_folder = own and (not run.clear_number or all(script.run is run for script in since))
        is_known = save.form != "template" or run.instances["train"].state == "success"
        has_work = save.missing_ok or outputs.files_for(run, ti.task_id)
        return has_folder and is_known and has_work and not save.blocked
    return ti.task_id in ("provision", "setup")
