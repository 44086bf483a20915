// Cancelling a job and tearing down a cluster: the buttons, and what became of them.
import { post } from "./api.js";
import { confirm } from "./confirm.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { notice, toneOf } from "./parts.js";

const SUCCESS_SHOWN_S = 60;

export function teardownButton(cluster, actions) {
  const underway = running(actions).some(
    (action) => action.kind === "teardown" && action.cluster_id === cluster.id,
  );
  const ask = () =>
    confirm({
      title: `Tear down ${cluster.name}?`,
      text: [
        `This removes ${count(cluster.num_nodes, "node")} on ${cluster.infra}, with the files there.`,
        cluster.run_state === "running" && " Its DAG run is still going, and may start new machines.",
        " Unless forced, it waits for running jobs and keeps unsaved outputs.",
        cluster.notice && h("span.kept-notice", cluster.notice),
      ],
      force: "End running jobs and delete unsaved outputs. They cannot be brought back.",
      verb: "Tear down",
      act: (force) => order(cluster.id, "teardown", { force }),
    });
  // It stays usable while a teardown waits for a job, so that one can still force it.
  return button(underway ? "Tearing down…" : "Tear down", cluster.name, cluster.can_edit, ask);
}

export function cancelButton(job, name, actions) {
  const underway = running(actions).some((action) => action.job_id === job.id);
  const ask = () =>
    confirm({
      title: `Cancel ${name}?`,
      text: "This ends the job's processes on every node. A task that waits for the job fails.",
      verb: "Cancel job",
      act: () => order(job.cluster_id, "cancel", { job_id: job.id }),
    });
  return button(underway ? "Cancelling…" : "Cancel", name, job.can_cancel, ask);
}

/** What the server could not reach, and how recent orders went. */
export const news = ({ problems, actions, now }) =>
  h(
    "div.stack",
    { role: "status", "data-key": "news" },
    problems.map((problem) => notice("warn", problem)),
    actions
      .filter((action) => action.state !== "done" || now - action.ended < SUCCESS_SHOWN_S)
      .map(({ kind, state, cluster_name: name, message }) =>
        notice(
          toneOf(state),
          h("strong", `${kind === "cancel" ? "Cancellation on" : "Teardown of"} ${name}: ${state}. `),
          message,
        ),
      ),
  );

const running = (actions) => actions.filter((action) => action.state === "running");

function button(verb, subject, allowed, onclick) {
  const title = !allowed && "This needs permission to edit the DAG.";
  return h("button.danger", { "aria-label": `${verb} ${subject}`, disabled: !allowed, title, onclick }, verb);
}

async function order(clusterId, kind, body) {
  await post(`clusters/${encodeURIComponent(clusterId)}/${kind}`, body);
  dispatchEvent(new Event("ordered"));
}
