// All jobs, with those in trouble first.

import { arrange, el, update } from "./dom.js";
import { TONE_MARKS, aged, clock, count, duration, size } from "./words.js";

const URGENCY = { bad: 0, warn: 1, good: 2, neutral: 2 };

/** A row for each job, or else the command that starts one. */
export class ListView {
  question = ["jobs"];
  crumb = "";
  title = "";
  element = el("div.jobs");
  #rows = new Map();
  #headings = { live: el("h2", "Jobs"), past: el("h2", "Earlier jobs") };
  #empty = el("section.card", { id: "empty" });

  show({ jobs, first_command: command }, staleS = null) {
    // An old failure must not push aside the jobs that run.
    const [live, past] = [jobs.filter((job) => job.live), jobs.filter((job) => !job.live)];
    live.sort((a, b) => URGENCY[a.tone] - URGENCY[b.tone] || b.started_at - a.started_at);
    past.sort((a, b) => b.updated_at - a.updated_at);
    const idle = live.filter((job) => !job.training).length;
    this.title = idle ? `${idle} of ${count(live.length, "job")} not training` : count(live.length, "job");
    this.#rows = new Map(jobs.map((job) => [job.id, this.#rows.get(job.id) ?? link(job)]));
    for (const job of jobs) update(this.#rows.get(job.id), aged(job, staleS), row);
    update(this.#empty, command, empty);
    const section = (heading, members) =>
      members.length ? [heading, ...members.map(({ id }) => this.#rows.get(id))] : [];
    const top = live.length ? section(this.#headings.live, live) : [this.#empty];
    arrange(this.element, [...top, ...section(this.#headings.past, past)]);
  }
}

function empty(command) {
  if (!command) return el("p", "No job is running.");
  const secured = location.protocol === "https:" && [" It also needs ", el("code", "--tls-ca"), " for TLS."];
  return [
    el("p", "No job is running. To start one, run this with your own script in place of train.py:"),
    el("pre.command", command),
    el("p.muted", "The command needs the same token as this page.", secured),
  ];
}

function link(job) {
  return el("a.card.job", { href: `#${new URLSearchParams({ job: job.id })}` });
}

function row(job) {
  const incidents = job.incident_count ? count(job.incident_count, "incident") : "no incidents";
  const history = job.lost_s ? `${incidents}, ${duration(job.lost_s)} lost` : incidents;
  const latest = job.latest && `${clock(job.latest.at)} ${job.latest.kind}: ${job.latest.summary}`;
  const when = job.live ? [] : [`${job.ended ? "ended" : "last seen"} ${clock(job.updated_at)}`];
  return [
    el(`span.mark.${job.tone}`, TONE_MARKS[job.tone]),
    el("div", el("h3", job.name), el(`strong.${job.tone}`, job.title)),
    el(
      "div",
      el("p", job.reason),
      el("p", (job.live && job.countdowns[0]) || latest),
      el("p.muted", [size(job), `attempt ${job.attempt}`, history, ...when].join(" · ")),
    ),
  ];
}
