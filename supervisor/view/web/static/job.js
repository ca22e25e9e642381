// One job. From the top: whether it trains and what broke, the ranks, the attempts, and the incidents.

import { el, facts, update } from "./dom.js";
import { Grid } from "./grid.js";
import { Incidents } from "./incidents.js";
import { timeline } from "./timeline.js";
import { TONE_MARKS, aged, clock, count, duration, size } from "./words.js";

/** The parts of one job's page. */
export class JobView {
  crumb = "";
  title = "";
  #state = el("div.state");
  #figures = el("div.figures");
  #newsHeading = el("p.muted");
  #news = el("div.news");
  #banner = el("section", { id: "banner" }, this.#state, el("div", this.#newsHeading, this.#news), this.#figures);
  #unwatched = el("section.card.warn", { id: "unwatched" });
  #keepingTrouble = el("section.card.warn", { id: "keeping-trouble" });
  #waits = el("section.card", { id: "waits" });
  #attempts = el("section.card", { id: "attempts" });
  #grid;
  #incidents;

  constructor(id) {
    this.question = ["job", { id }];
    this.#grid = new Grid(id);
    this.#incidents = new Incidents(id);
    const columns = el("div.columns", this.#grid.element, this.#attempts);
    const warnings = [this.#unwatched, this.#keepingTrouble];
    this.element = el("div.stack", this.#banner, ...warnings, this.#waits, columns, this.#incidents.element);
  }

  /** `staleS` is the time since the supervisor last answered, once it has stopped doing so. */
  show(answer, staleS = null) {
    const job = aged(answer, staleS);
    this.crumb = job.name;
    this.title = `${TONE_MARKS[job.tone]} ${job.name}: ${job.title}`;
    this.element.classList.toggle("outdated", !job.live && !job.ended);
    this.#banner.className = `card ${job.tone}`;
    update(this.#state, [job.tone, job.title, job.reason, job.name, size(job)], state);
    // The supervisor's clock, which may differ from the reader's.
    this.#showNews(job, answer.live ? job.updated_at + (staleS ?? 0) : null);
    update(this.#figures, figures(job), facts);
    this.#unwatched.hidden = !job.unwatched.length;
    update(this.#unwatched, job.unwatched, unwatched);
    this.#keepingTrouble.hidden = !job.keeping_trouble;
    update(this.#keepingTrouble, job.keeping_trouble, (text) => [el("h2", "Kept state"), el("p", text)]);
    this.#waits.hidden = !job.waits.length && !job.other_waiters;
    update(this.#waits, [job.waits, job.other_waiters], waits);
    update(this.#attempts, [job.attempts, job.updated_at, !job.live], timeline);
    if (staleS !== null) return; // These two would ask the supervisor.
    this.#grid.show(job.grid);
    this.#incidents.show(job);
  }

  #showNews({ countdowns, latest, has_fault: hasFault, live, updated_at: seenAt }, now) {
    if (countdowns.length && !hasFault) {
      this.#newsHeading.textContent = live ? "Now" : `At ${clock(seenAt)}`;
      update(this.#news, countdowns.slice(0, 3), (lines) => lines.map((line) => el("p.lead", line)));
    } else if (latest) {
      const age = now === null ? "" : `, ${duration(now - latest.at)} ago`;
      this.#newsHeading.textContent = `Last incident: ${latest.kind} at ${clock(latest.at)}${age}`;
      update(this.#news, [latest.summary, latest.details.slice(0, 3), [latest.outcome, ...countdowns]], incident);
    } else {
      this.#newsHeading.textContent = "";
      update(this.#news, null, () => el("p.lead.muted", "No incidents."));
    }
  }
}

function state([tone, title, reason, name, ranks]) {
  const words = el("div", el("h1", title), el("p.reason", reason), el("p.muted", `${name} · ${ranks}`));
  return [el(`span.mark.${tone}`, TONE_MARKS[tone]), words];
}

function incident([summary, details, outcomes]) {
  const lines = (selector, texts) => texts.map((text) => el(selector, text));
  return [el("p.lead", summary), lines("p.code", details), lines("p.outcome", outcomes)];
}

function figures(job) {
  const age = job.updated_at - job.started_at;
  return [
    ["Attempt", String(job.attempt)],
    ["Restarts used", `${job.restarts} of ${job.max_restarts}`],
    ["Lost to faults", duration(job.lost_s)],
    job.probably_repeated_s && ["Probably repeated", duration(job.probably_repeated_s)],
    job.gpu_cost && ["Cost", job.gpu_cost],
    ["Spent training", job.trained_share === null ? "–" : `${(100 * job.trained_share).toFixed(1)}%`],
    [job.live ? "Running for" : job.ended ? "Lasted" : "Had run for", duration(age)],
    ...job.keeping,
    job.spare_count && ["Spares", count(job.spare_count, "node")],
    job.live && job.held_s && ["Hold ends in", duration(job.held_s)],
  ].filter(Boolean);
}

function unwatched(lines) {
  return [el("h2", "What we cannot see"), lines.map((line) => el("p", line))];
}

function waits([chains, others]) {
  const side = (ranks, site) => el("div", el("strong", ranks), el("p.code", site));
  return [
    el("h2", "Who waits for whom"),
    chains.map((wait) =>
      el("div.wait", side(wait.who, wait.at), el("span.muted", "waiting for →"), side(wait.whom, wait.whom_at)),
    ),
    others > 0 &&
      el("p.muted", `${count(others, chains.length ? "more rank" : "rank")} waiting, at lines that are not shown.`),
  ];
}
