// Chooses the view, renews it every second, and says when it cannot.

import { Missing, Refused, ask, forgetToken, hasToken, keepToken } from "./api.js";
import { arrange, el } from "./dom.js";
import { JobView } from "./job.js";
import { ListView } from "./list.js";
import { clock, duration } from "./words.js";

const POLL_MS = 1000;
const byId = (id) => document.getElementById(id);

let view;
let timer;
let turn = 0; // An answer to an earlier turn is about a view that the reader has left.
let heardAt = null;
let shown = null; // The answer that `view` shows.
let mayOpenOnlyJob = true;

function route() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  if (fragment.has("token")) {
    // A browser sends no fragment to a server. It still has no place in the address bar.
    keepToken(decodeURIComponent(location.hash.match(/token=([^&]*)/)[1].replace(/%(?![0-7][0-9a-f])/gi, "%25")));
    fragment.delete("token");
    history.replaceState(null, "", `#${fragment}`);
  }
  view = fragment.has("job") ? new JobView(fragment.get("job")) : new ListView();
  shown = null;
  byId("view").replaceChildren();
  byId("crumb").textContent = "";
  poll();
}

async function poll() {
  clearTimeout(timer);
  const ownTurn = ++turn;
  if (!hasToken()) return askForToken({ refused: false });
  const outcome = await ask(...view.question).catch((error) => error);
  if (ownTurn !== turn) return;
  if (outcome instanceof Refused) return askForToken({ refused: true });
  timer = setTimeout(poll, POLL_MS);
  byId("login").hidden = true;
  if (outcome instanceof Missing) showMissing();
  else if (outcome instanceof Error) showLost();
  else show(outcome);
}

function show(answer) {
  const onlyJob = mayOpenOnlyJob && view instanceof ListView && answer.jobs.length === 1 ? answer.jobs[0] : null;
  mayOpenOnlyJob = false;
  if (onlyJob) return location.replace(`#${new URLSearchParams({ job: onlyJob.id })}`);
  shown = answer;
  view.show(answer);
  arrange(byId("view"), [view.element]);
  byId("crumb").textContent = view.crumb;
  showLive(view.title);
}

function showMissing() {
  const text = "This supervisor does not have that job. If it has just started, the job's nodes have yet to return. ";
  shown = null;
  if (!byId("missing"))
    arrange(byId("view"), [el("p.card", { id: "missing" }, text, el("a", { href: "#" }, "All jobs"))]);
  showLive("No such job");
}

function showLive(title) {
  heardAt = Date.now() / 1000;
  document.title = `${title} · nccl-supervisor`;
  setConnection("live");
}

function showLost() {
  const text =
    `✕ Lost the supervisor. ${heardAt ? `This is how things stood at ${clock(heardAt)}. ` : ""}` +
    "Training may go on, or the job that hosted it may have ended. Trying again…";
  if (byId("alert").textContent !== text) byId("alert").textContent = text;
  document.title = "✕ Lost the supervisor · nccl-supervisor";
  setConnection("lost");
  showAges();
}

/** Time goes on while the supervisor is lost, and a poll may then take seconds to fail. */
function showAges() {
  if (document.body.dataset.connection !== "lost" || heardAt === null) return;
  const staleS = Date.now() / 1000 - heardAt;
  byId("silence").textContent = `No answer for ${duration(staleS)}.`;
  if (shown) view.show(shown, staleS);
}

function setConnection(state) {
  document.body.dataset.connection = state;
  byId("lost").hidden = state !== "lost";
  byId("pulse").textContent = { live: `● live, ${clock(heardAt)}`, lost: "○ not live" }[state] ?? "";
}

function askForToken({ refused }) {
  forgetToken();
  setConnection("none");
  document.title = "nccl-supervisor";
  byId("view").replaceChildren();
  byId("login").hidden = false;
  byId("refused").hidden = !refused;
  byId("token").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value);
  byId("token").value = "";
  poll();
});
addEventListener("hashchange", route);
// A browser slows the timers of a tab that is out of sight.
document.addEventListener("visibilitychange", () => !document.hidden && hasToken() && poll());
setInterval(showAges, POLL_MS);
route();
