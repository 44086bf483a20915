"""The oracle for tasks that must pass. Without it, a product that never ran anything would break no rule."""

NEEDLESS = "a task failed for no reason"


def needless(run, ti, scripts, outputs):
    """It holds only while every machine that the history has had is still there."""
    if ti.error and _had_to_pass(run, ti, scripts, outputs):
        yield NEEDLESS, f"{ti.task_id} of {run.run_id}: {ti.error}"


def _had_to_pass(run, ti, scripts, outputs):
    own = [script for script in scripts if script.run is run]
    # Once the run has been over, another may have been given its folder.
    if own and run.clear_number and any(script.run is not run for script in scripts[scripts.index(own[0]) :]):
        return ti.task_id in ("provision", "setup", "train") and not _failed_as_told(ti, own)
    if save := run.plan.saves.get(ti.task_id):
        # What came with the code, or from an earlier run, is no output of this one.
        files = outputs.files_for(run, ti.task_id)
        ranks = {copy.rank for copy in files if copy.writer and copy.writer.run is run}
        has_work = own and (save.missing_ok or len(ranks) >= (own[0].num_nodes if save.all_nodes else 1))
        is_known = save.form != "template" or run.instances["train"].state == "success"
        return has_work and is_known and not save.blocked
    return ti.task_id in ("provision", "setup", *run.plan.jobs) and not _failed_as_told(ti, own)


def _failed_as_told(ti, scripts):
    its = [script for script in scripts if script.task == ti.task_id]
    return its and its[-1].failing is not None and "exit code 1" in str(ti.error)
