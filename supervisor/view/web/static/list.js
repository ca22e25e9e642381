// All jobs, with those in trouble first.

import { arrange, el, update } from "./dom.js";
import { TONE_MARKS, clock, count, duration, size } from "./words.js";

const URGENCY = { bad: 0, warn: 1, good: 2, quiet: 2 };

export class ListView {
  question = ["jobs"];
  crumb = "";
  title = "";
  element = el("div.jobs");
  #rows = new Map();
  #empty = el("p.card", "No job yet. Start one with ", el("code", "supervisor run --supervisor=HOST:PORT"), ".");

  show(jobs) {
    jobs.sort((a, b) => URGENCY[a.tone] - URGENCY[b.tone] || a.ended - b.ended || b.started_at - a.started_at);
    // An old failure must not push aside the jobs that run.
    const [running, ended] = [jobs.filter((job) => !job.ended), jobs.filter((job) => job.ended)];
    const troubled = running.filter((job) => URGENCY[job.tone] < 2).length;
    this.title = troubled
      ? `${troubled} of ${count(running.length, "job")} not training`
      : count(running.length, "job");
    this.#rows = new Map(jobs.map((job) => [job.id, this.#rows.get(job.id) ?? link(job)]));
    for (const job of jobs) update(this.#rows.get(job.id), job, row);
    const section = (heading, members) =>
      members.length ? [el("h2", heading), ...members.map((job) => this.#rows.get(job.id))] : [];
    arrange(this.element, jobs.length ? [...section("Jobs", running), ...section("Ended", ended)] : [this.#empty]);
  }
}

function link(job) {
  return el("a.card.job", { href: `#${new URLSearchParams({ job: job.id })}` });
}

function row(job) {
  const history = job.incident_count
    ? `${count(job.incident_count, "incident")}, ${duration(job.lost_s)} lost`
    : "no incidents";
  const latest = job.latest && `${clock(job.latest.at)} ${job.latest.kind}: ${job.latest.summary}`;
  return [
    el(`span.mark.${job.tone}`, TONE_MARKS[job.tone]),
    el("div", el("h3", job.name), el(`strong.${job.tone}`, job.words)),
    el(
      "div",
      el("p", job.countdowns[0] ?? latest),
      el("p.muted", `${size(job)} · attempt ${job.attempt} · ${history}`),
    ),
  ];
}
