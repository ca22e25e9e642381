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

/** Makes `element` show `draw(data)`. Nodes that are there are changed in place, so they keep focus and scrolling. */
export function update(element, data, draw) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(element) === text) return;
  drawnFrom.set(element, text);
  const drawn = document.createElement("div");
  drawn.append(...present([draw(data)]));
  takeChildren(element, drawn);
}

function takeChildren(element, drawn) {
  const wanted = [...drawn.childNodes];
  for (const extra of [...element.childNodes].slice(wanted.length)) extra.remove();
  wanted.forEach((node, index) => {
    const old = element.childNodes[index];
    if (!old) element.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element) takeElement(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
}

function takeElement(old, drawn) {
  for (const name of old.getAttributeNames()) if (!drawn.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of drawn.attributes) {
    if (name === "style") old.style.cssText = value; // The content security policy forbids the attribute.
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = drawn.onclick;
  takeChildren(old, drawn);
}

/** Makes `children` the element's own, and leaves alone those that are in place. */
export function arrange(element, children) {
  const focused = document.activeElement;
  for (const old of [...element.children]) if (!children.includes(old)) old.remove();
  children.forEach((child, index) => {
    if (element.children[index] !== child) element.insertBefore(child, element.children[index] ?? null);
  });
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true }); // It moved.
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
