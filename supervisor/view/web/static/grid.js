// The ranks by node. A large job shows the nodes that stand out, above a map with one square for each node.

import { ask } from "./api.js";
import { el, facts, update } from "./dom.js";

const ALL_NODES_UP_TO = 24;
const ALL_RANKS_UP_TO = 256;
const MAX_STANDING_OUT = 6;

// The most alarming first: a node looks as its worst rank does. Each has a mark, so colour is never the only sign.
const LOOKS = [
  ["at fault", "blamed", "!"],
  ["awaited", "blamed", "?"],
  ["crashed", "bad", "✕"],
  ["unreachable", "bad", "⊘"],
  ["stopped", "bad", "■"],
  ["named in an incident", "warn", "!"],
  ["silent", "warn", "~"],
  ["paused", "calm", "‖"],
  ["waiting", "warn", "…"],
  ["starting", "calm", "↑"],
  ["unwatched", "neutral", "○"],
  ["status unknown", "neutral", "?"],
  ["killed", "neutral", "–"],
  ["ending", "calm", "↓"],
  ["running", "good", "▸"],
  ["exited", "neutral", "✓"],
].map(([name, tone, mark], order) => ({ name, tone, mark, order }));
const LOOK_OF = Object.fromEntries(LOOKS.map((look) => [look.name, look]));

/** The card with a job's ranks, and which node and rank the reader has picked. */
export class Grid {
  #legend = el("ul.legend");
  #nodes = el("div.nodes");
  #picked = el("div.picked");
  #caption = el("p.muted");
  #map = el("div.map");
  element = el(
    "section.card",
    { id: "ranks" },
    el("h2", "Ranks"),
    this.#legend,
    this.#nodes,
    this.#picked,
    this.#caption,
    this.#map,
  );
  #jobId;
  #grid;
  #pickedNode = null;
  #pickedRank = null;

  constructor(jobId) {
    this.#jobId = jobId;
    this.#map.addEventListener("click", ({ target }) => {
      if (target === this.#map) return;
      this.#pickedNode = [...this.#map.children].indexOf(target);
      this.show(this.#grid);
    });
  }

  show(grid) {
    this.#grid = grid;
    const looks = grid.states.map((state) => LOOK_OF[grid.state_names[state]] ?? LOOK_OF.unwatched);
    for (const rank of grid.named) if (rank < looks.length) looks[rank] = LOOK_OF["named in an incident"];
    for (const rank of grid.status_unknown) looks[rank] = LOOK_OF["status unknown"];
    for (const rank of grid.awaited) looks[rank] = LOOK_OF.awaited;
    for (const rank of grid.blamed) if (rank < looks.length) looks[rank] = LOOK_OF["at fault"];
    const nodes = grid.nodes.map(([name, first], index) => {
      const own = looks.slice(first, grid.nodes[index + 1]?.[1]);
      return { name, first, looks: own, worst: LOOKS[Math.min(...own.map((look) => look.order))] };
    });
    const large = nodes.length > ALL_NODES_UP_TO || looks.length > ALL_RANKS_UP_TO;
    const shown = large ? [...new Set([...standingOut(nodes), nodes[this.#pickedNode]])].filter(Boolean) : nodes;

    update(
      this.#legend,
      [...tally(looks)].sort(([a], [b]) => a.order - b.order),
      legend,
    );
    this.#nodes.classList.toggle("roomy", looks.length <= 16 && nodes.length <= 3);
    update(this.#nodes, shown, () => shown.map((node) => this.#node(node)));
    this.#caption.textContent = large
      ? "A square for each node, drawn as its worst rank. Click one for its ranks."
      : "";
    this.#showMap(large ? nodes : []);
    this.#showPicked();
  }

  #node({ name, first, looks }) {
    const cells = looks.map((look, index) => {
      const label = `rank ${first + index}: ${look.name}`;
      const onclick = () => this.#pick(first + index);
      return el(
        `button.cell.${look.tone}`,
        { title: label, ariaLabel: label, onclick },
        el("i", look.mark),
        String(first + index),
      );
    });
    return el("div.node", el("h3", { title: name }, name), el("div.cells", cells));
  }

  /** Thousands of squares, of which few change. */
  #showMap(nodes) {
    this.#map.classList.toggle("dense", nodes.length > 512);
    if (this.#map.children.length !== nodes.length) this.#map.replaceChildren(...nodes.map(() => el("span")));
    [...this.#map.children].forEach((square, index) => {
      const { name, first, looks, worst } = nodes[index];
      const title = `${name}, ranks ${first}-${first + looks.length - 1}: ${worst.name}`;
      if (square.title !== title) Object.assign(square, { title, className: worst.tone, textContent: worst.mark });
    });
  }

  #pick(rank) {
    this.#pickedRank = rank === this.#pickedRank ? null : rank;
    this.#showPicked();
  }

  async #showPicked() {
    const rank = this.#pickedRank;
    const answer = rank === null ? null : await ask("rank", { id: this.#jobId, rank }).catch(() => null);
    if (rank === this.#pickedRank)
      update(this.#picked, answer, () => answer && [el("h3", answer.title), facts(answer.facts)]);
  }
}

function tally(looks) {
  const counts = new Map();
  for (const look of looks) counts.set(look, (counts.get(look) ?? 0) + 1);
  return counts;
}

/** Those with a suspect, and those that are unlike most. */
function standingOut(nodes) {
  const [[usual]] = [...tally(nodes.map((node) => node.worst))].sort(([, a], [, b]) => b - a);
  const odd = nodes.filter((node) => node.worst !== usual || usual.tone === "blamed");
  return odd.sort((a, b) => a.worst.order - b.worst.order).slice(0, MAX_STANDING_OUT);
}

function legend(counts) {
  if (!counts.length) return el("li.muted", "None has started.");
  return counts.map(([look, ranks]) =>
    el("li", el(`i.swatch.${look.tone}`, look.mark), `${ranks.toLocaleString("en")} ${look.name}`),
  );
}
