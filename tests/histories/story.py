"""What happened in a history, in words and in numbers."""

from collections import Counter


class Story:
    def __init__(self, seed):
        self.seed, self.lines, self.tally = seed, [], Counter()
        #: The first breach of each rule.
        self.breaches = {}

    def tell(self, kind, line):
        self.tally[kind] += 1
        self.lines.append(line)

    def tell_turn(self, run, ti, script, cluster_exists):
        """`script` is the one that began in this turn, if any did."""
        kind, detail = f"{'job' if ti.task_id in run.plan.jobs else ti.task_id}: {ti.state}", script
        if save := run.plan.saves.get(ti.task_id):
            kind = f"save ({'blocked' if save.blocked else save.form}): {ti.state}"
        elif ti.task_id == "check":
            kind = detail = f"check ({run.plan.check}): {'passes' if run.passes else 'stops the save'}"
        elif ti.task_id == "teardown" and ti.state != "deferred":
            kind = detail = f"teardown: {'kept' if cluster_exists else 'removed'}"
        parts = [f"{ti.task_id} of {run.run_id}, try {ti.try_number}: {ti.state}", detail, ti.error]
        self.tell(kind, ". ".join(shortened(part) for part in parts if part))
        self.tally.update(f"script: {verb}" for verb, _, _ in (script.actions if script else ()))

    def note(self, breaches):
        for rule, detail in breaches:
            if rule not in self.breaches:
                self.breaches[rule] = detail
                self.lines.append(f"BREACH, {rule}: {detail}")

    def __str__(self):
        return "\n  ".join([f"Seed {self.seed}:", *self.lines])


def shortened(text):
    return " ".join(str(text).split())[:300]
