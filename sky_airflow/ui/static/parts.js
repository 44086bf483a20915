// Small pieces that both views use.
import { h } from "./dom.js";
import { duration, moment, percent } from "./format.js";

const TONES = {
  good: ["success", "succeeded", "done"],
  busy: ["running", "starting", "finishing", "deferred", "pending", "restarting"],
  warn: ["up_for_retry", "upstream_failed", "cancelled"],
  quiet: [
    "detached",
    "queued",
    "scheduled",
    "skipped",
    "removed",
    "stopped",
    "gone",
    "up_for_reschedule",
    null,
    undefined,
  ],
};
const FLAGS = {
  orphaned: ["bad", "Its run has ended, and nothing will tear it down."],
  kept: ["kept", "It holds the only copy of an output."],
  idle: ["warn", "It is on, and no node is busy."],
};

/** The ways for a job to fail are many, so a state that is not listed is one. */
export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "bad";
export const badge = (state) =>
  h(`span.badge.${toneOf(state)}`, (state ?? "not started").replaceAll("_", " "));

export const flagsOf = (cluster) => Object.keys(FLAGS).filter((flag) => cluster[flag]);
export const flagTone = (flag) => FLAGS[flag][0];
export const flagMeaning = (flag) => FLAGS[flag][1];
export const clusterBadges = (cluster) =>
  h(
    "span.badges",
    badge(cluster.state),
    flagsOf(cluster).map((flag) => h(`span.badge.${flagTone(flag)}`, { title: (flag === "kept" && cluster.notice) || flagMeaning(flag) }, flag)),
  );

export const notice = (tone, ...content) => h(`p.notice.${tone}`, ...content);
export const empty = (title, text, ...more) => h("div.empty", h("strong", title), h("p", text), more);
export const bar = (share) => h("span.bar", { vars: { share: Math.min(1, share || 0) } });
export const meter = (value) => (value == null ? "–" : h("span.meter", bar(value / 100), percent(value)));

export const section = (title, note, ...content) =>
  h(
    "section",
    { "aria-label": title, "data-key": title },
    h("div.title", h("h2", title), note && h("small", note)),
    content,
  );

/** Each figure is [label, value, note, tone]. */
export const figures = (...all) =>
  h(
    "dl.figures",
    all.map(([label, value, note, tone = "plain"]) =>
      h(`div.card.${tone}`, h("dt", label), h("dd", value, h("small", note))),
    ),
  );

/** `columns` maps a heading to a row's cell. "#" before a heading aligns it as a number, and "_" hides it. */
export function table(columns, rows, key, rowClass = () => null) {
  const cells = Object.entries(columns).map(([heading, cell]) => ({
    label: heading.startsWith("_") ? h("span.unseen", heading.slice(1)) : heading.replace(/^#/, ""),
    class: /^[#_]/.test(heading) && "number",
    cell,
  }));
  const line = (row) =>
    h(
      "tr",
      { "data-key": key(row), class: rowClass(row) },
      cells.map((c) => h("td", { class: c.class }, c.cell(row))),
    );
  const headings = cells.map((c) => h("th", { scope: "col", class: c.class }, c.label));
  return h("div.card.scrolls", h("table", h("thead", h("tr", headings)), h("tbody", rows.map(line))));
}

export function powerOff({ powers_off_at: time }, now) {
  if (time == null) return "–";
  return [time > now ? `in ${duration(time - now)}` : "due", h("small", moment(time))];
}

export const elapsed = ({ started, ended }, now) => duration(started && (ended ?? now) - started);
