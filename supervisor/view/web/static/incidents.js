// The incidents, the newest first. Evidence is fetched one rank at a time, when it is opened.

import { ask } from "./api.js";
import { arrange, el, facts, table, update } from "./dom.js";
import { clock, count, duration } from "./words.js";

/** The card with a job's incidents. */
export class Incidents {
  #heading = el("h2");
  element = el("section.card", { id: "incidents" });
  #jobId;
  #shown = new Map();

  constructor(jobId) {
    this.#jobId = jobId;
  }

  show({ incidents, incident_count: total }) {
    const left = total > incidents.length ? `: the first and the last ${incidents.length - 1}` : "";
    this.#heading.textContent = count(total, "incident") + left;
    this.element.hidden = !total;
    const keep = ({ key }, index) => [key, this.#shown.get(key) ?? new Incident(this.#jobId, { open: index === 0 })];
    this.#shown = new Map(incidents.map(keep));
    for (const incident of incidents) this.#shown.get(incident.key).show(incident);
    arrange(this.element, [this.#heading, ...[...this.#shown.values()].map((each) => each.element)]);
  }
}

/** One incident, and whose evidence it shows. */
class Incident {
  #summary = el("summary");
  #story = el("div.story");
  #tabs = el("div.tabs");
  #evidence = el("div.evidence");
  element = el("details", this.#summary, el("div.body", this.#story, this.#tabs, this.#evidence));
  #jobId;
  #incident;
  #rank = null; // Whose evidence is shown, or on its way.

  constructor(jobId, { open }) {
    this.#jobId = jobId;
    this.element.open = open;
    this.element.addEventListener("toggle", () => this.show(this.#incident));
  }

  show(incident) {
    this.#incident = incident;
    const { kind, acted_on: actedOn, summary, at, attempt, lost_s: lostS, evidence_ranks: evidenceRanks } = incident;
    update(this.#summary, [kind, summary, duration(lostS), clock(at)], () => [
      el(`span.kind.${actedOn ? "bad" : "warn"}`, kind),
      el("span.what", summary),
      el("span.muted", `attempt ${attempt} · ${clock(at)}${lostS ? ` · ${duration(lostS)} lost` : ""}`),
    ]);
    if (!this.element.open) return;
    update(this.#story, { ...incident, lost_s: null }, story);
    update(this.#tabs, evidenceRanks, () => {
      if (!evidenceRanks.length) return el("p.muted", "No evidence is kept.");
      return [el("h3", "Evidence of rank"), evidenceRanks.map((each) => this.#tab(each))];
    });
    if (this.#rank === null && evidenceRanks.length) this.#showEvidence(evidenceRanks[0][0]);
  }

  #tab([rank, blamed]) {
    const settings = { value: rank, ariaPressed: rank === this.#rank, onclick: () => this.#showEvidence(rank) };
    return el("button", settings, String(rank), blamed && el("b", " at fault"));
  }

  async #showEvidence(rank) {
    this.#rank = rank;
    for (const tab of this.#tabs.querySelectorAll("button")) tab.ariaPressed = Number(tab.value) === rank;
    const answer = await ask("evidence", { id: this.#jobId, incident: this.#incident.key, rank }).catch(() => null);
    if (rank !== this.#rank) return;
    if (!answer) this.#rank = null; // The next poll asks again.
    update(this.#evidence, answer, evidence);
    const traceback = this.#evidence.querySelector(".traceback");
    traceback?.scrollTo(0, traceback.scrollHeight); // The exception is at its end.
  }
}

function story({ details, hint, outcome, phases, costs, logs, recorder_dumps: dumps }) {
  return [
    details.map((line) => el("p.code", line)),
    el("p.outcome", outcome),
    hint && el("p", el("strong", "Hint: "), hint),
    costs.map((line) => el("p.muted", line)),
    logs.map((line) => el("p", el("strong", "Output of "), el("code", line))),
    dumps && el("p", el("strong", "Flight Recorder dumps, on each node: "), el("code", dumps)),
    phases.length > 0 && facts(phases.map(([phase, seconds]) => [phase, duration(seconds)])),
  ];
}

function evidence(seen) {
  if (!seen) return el("p.muted", "The evidence could not be fetched.");
  const stack = ({ thread, frames }) => [
    el("h4", `Thread ${thread}, innermost call first`),
    el("pre", frames.join("\n")),
  ];
  const [main, ...others] = seen.stacks;
  const code = [
    seen.traceback && [el("h4", "Traceback"), el("pre.traceback", seen.traceback)],
    main && stack(main),
    others.length > 0 && el("details", el("summary", count(others.length, "other thread")), others.map(stack)),
  ];
  const collectives = seen.collectives.length > 0 && [
    el("h4", "Last collectives, newest first"),
    table(["Collective", "Group", "Input", "State"], [...seen.collectives].reverse()),
  ];
  return [facts(seen.facts), el("div.columns", el("div", code), el("div.collectives", collectives))];
}
