// The only way that anything enters the page. A string always becomes a text node, never markup.

/** `el("p.muted", {title: "..."}, "text", child)`. Children that are null, false or "" are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...present(children));
  return element;
}

const drawnFrom = new WeakMap();

/** Fills `element` with `draw(data)`, unless it shows that already: redrawing would drop a selection or the focus. */
export function update(element, data, draw) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(element) === text) return;
  drawnFrom.set(element, text);
  element.replaceChildren(...present([draw(data)]));
}

/** Makes `children` the element's own, and leaves alone those that are in place. */
export function arrange(element, children) {
  for (const old of [...element.children]) if (!children.includes(old)) old.remove();
  children.forEach((child, index) => {
    if (element.children[index] !== child) element.insertBefore(child, element.children[index] ?? null);
  });
}

export function table(headers, rows) {
  const row = (tag, cells) =>
    el(
      "tr",
      cells.map((cell) => el(tag, cell)),
    );
  const body = rows.map((cells) => row("td", cells));
  return el("div.scrolls", el("table", el("thead", row("th", headers)), el("tbody", body)));
}

export function facts(pairs) {
  return el(
    "dl.facts",
    pairs.map(([name, value]) => el("div", el("dt", name), el("dd", value))),
  );
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}
