// Building elements. A string is always a text node: nothing in the hub parses markup.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Replace an element's children. Lists are flattened, and false, null and undefined are left out. */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) if (child !== false && child != null) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/** A function that draws `data` into `element` only if it has changed, and keeps the focus on its link. */
export function painter(element, draw) {
  let painted;
  return (data) => {
    if (painted === (painted = JSON.stringify(data))) return;
    const focused = element.contains(document.activeElement) && document.activeElement.href;
    fill(element, draw(data));
    const links = focused ? [...element.querySelectorAll("a")] : [];
    links.find((link) => link.href === focused)?.focus({ preventScroll: true });
  };
}

const ICONS = {
  sessions: "M4 6h16M4 12h16M4 18h10",
  approvals: "M4 13l2.5-8h11L20 13v6H4zM4 13h5l1 2.5h4l1-2.5h5",
  usage: "M5 20v-7M12 20V4M19 20V9",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM16 16l4.5 4.5",
  check: "M5 12.5l4.5 4.5L19 7.5",
  cross: "M6 6l12 12M18 6L6 18",
  stop: "M6 6h12v12H6z",
  back: "M14.5 6l-6 6 6 6",
  theme: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5z",
  leave: "M10 5H5v14h5M14 8l4 4-4 4M18 12H9",
  warning: "M12 4l9 16H3zM12 10v4.5M12 17.2v.1",
  prompt: "M12 4.5a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7zM5 20a7 5.5 0 0 1 14 0",
  text: "M4 5h16v11h-9l-4 4v-4H4z",
  reasoning: "M9.5 20h5M9 16.5c0-2-3-3-3-7a6 6 0 0 1 12 0c0 4-3 5-3 7z",
  tool: "M5 7l5 5-5 5M12.5 17.5H19",
  note: "M12 10a2 2 0 1 0 0 4 2 2 0 0 0 0-4z",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}
