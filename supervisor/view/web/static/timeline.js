// The attempts: a bar from the first one's start until now, and a table of the latest.

import { el, table } from "./dom.js";
import { clock, duration } from "./words.js";

const MAX_ROWS = 6;
const KINDS = { training: "training", lost: "lost to a fault", other: "starting or stopping" };

export function timeline([attempts, now, past]) {
  if (!attempts.length) return [el("h2", "Attempts"), el("p.muted", "None has started.")];
  const start = attempts[0].started_at;
  const span = (kind, from, to, title) => {
    const part = el(`span.${kind}`, { title: `${title}: ${duration(to - from)}` });
    // A span that has only just begun still has its least width, which must fit into the bar.
    part.style.left = `min(${(100 * (from - start)) / (now - start)}%, 100% - 3px)`;
    part.style.width = `${(100 * (to - from)) / (now - start)}%`;
    return part;
  };
  const trained = attempts.filter((each) => each.training_at !== null);
  const faulted = attempts.filter((each) => each.fault && each.ended_at !== null);
  const bar = el(
    "div.bar",
    trained.map((each) => span("training", each.training_at, each.ended_at ?? now, `attempt ${each.attempt} trained`)),
    faulted.map((each) =>
      span("lost", each.ended_at, Math.min(each.ended_at + each.lost_s, now), `lost to a ${each.fault}`),
    ),
  );
  const rows = attempts
    .slice(-MAX_ROWS)
    .reverse()
    .map((each) => [
      String(each.attempt),
      clock(each.started_at),
      each.training_at === null ? "–" : duration((each.ended_at ?? now) - each.training_at),
      each.fault ? [each.fault, each.blamed].filter(Boolean).join(", ") : "–",
      each.fault ? duration(each.lost_s) : "–",
    ]);
  return [
    el("h2", "Attempts"),
    el(
      "ul.legend",
      Object.entries(KINDS).map(([kind, words]) => el("li", el(`i.swatch.${kind}`), words)),
    ),
    bar,
    el("p.axis.muted", el("span", clock(start)), el("span", past ? clock(now) : "now")),
    table(["Attempt", "Started", "Trained", "Fault", "Lost"], rows),
  ];
}
