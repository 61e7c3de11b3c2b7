// Building elements and writing figures. Strings from the program only ever become text nodes.

const $ = id => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sum = (items, of = x => x) => items.reduce((total, item) => total + of(item), 0);
const best = (items, by) => items.reduce((a, b) => (by(b) > by(a) ? b : a), items[0]);
const classes = (...names) => names.filter(Boolean).join(" ");

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function scaled(value, units) {
  const power = clamp(Math.floor(Math.log10(Math.max(+value.toPrecision(3), 1)) / 3), 0, units.length - 1);
  return `${+(value / 1000 ** power).toPrecision(3)} ${units[power]}`;
}
const bytes = count => scaled(count, ["B", "kB", "MB", "GB", "TB"]);
const duration = seconds => (seconds === null ? "" : scaled(seconds * 1e6, ["µs", "ms", "s"]));
const percent = share => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const cutEnd = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const cutStart = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const fileAndLine = place => place.replace(/^.*[\\/]/, "");

// Round values for an axis from `low` to `high`, at most about `count` of them.
function ticks(low, high, count) {
  const rough = (high - low) / Math.max(count, 1), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(factor => factor * power >= rough), found = [];
  for (let at = Math.ceil(low / step); at * step <= high; at++) found.push(at * step);
  return found;
}

// A line, or the label that says more. Where room is short, the end of either stays.
function placeTag(place, label) {
  const [, file, line] = fileAndLine(place).match(/^(.*?)(:\d+)?$/s);
  return html("span", { class: "place", title: classes(place, label) },
    label ? html("span", { class: "label" }, html("bdi", {}, label))
      : [html("span", { class: "file" }, file), html("span", { class: "line" }, line)]);
}

const bar = (share, text) => html("span", { class: "bar", style: `--share: ${100 * share}%` }, text);
const message = (...parts) => html("div", { class: "message" }, ...parts);
const swatch = (kind, text) => html("span", {}, html("span", { class: `swatch ${kind}` }), text);

// Runs the action that `actions` has for a key, if it has one.
function onKey(event, actions) {
  const name = event.key.length === 1 ? event.key.toLowerCase() : (event.shiftKey ? "Shift" : "") + event.key;
  if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, name)) return;
  event.preventDefault();
  event.stopPropagation();
  actions[name]();
}

// Fills a tab list. It is one stop for Tab, and the arrows move along it.
function tabs(list, titles, choose) {
  const buttons = titles.map((title, at) => html("button", { role: "tab", onclick: () => choose(at) }, title));
  const move = by => () => {
    const at = (buttons.indexOf(document.activeElement) + by + buttons.length) % buttons.length;
    choose(at);
    buttons[at].focus();
  };
  list.replaceChildren(...buttons);
  list.onkeydown = event => onKey(event, { ArrowLeft: move(-1), ArrowRight: move(1) });
  return chosen => buttons.forEach((button, at) => {
    button.setAttribute("aria-selected", at === chosen);
    button.tabIndex = at === chosen ? 0 : -1;
  });
}

// Dragging pans and the wheel zooms. A drag is not a click on what lay under it.
function panAndZoom(element, pan, zoom) {
  let last = null, isDrag = false;
  element.addEventListener("pointerdown", event => { [last, isDrag] = [event.button ? null : event, false]; });
  element.addEventListener("pointermove", event => {
    if (!last || !event.buttons) return;
    const [x, y] = [event.clientX - last.clientX, event.clientY - last.clientY];
    if (!isDrag && Math.hypot(x, y) < 4) return;
    element.setPointerCapture(event.pointerId);
    [last, isDrag] = [event, true];
    pan(x, y);
  });
  element.addEventListener("pointerup", () => { last = null; });
  element.addEventListener("click", event => isDrag && event.stopPropagation(), true);
  element.addEventListener("wheel", event => {
    event.preventDefault();
    const corner = element.getBoundingClientRect(), unit = event.deltaMode ? 30 : event.ctrlKey ? 5 : 1;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(-event.deltaX, 0);
    else zoom(Math.exp(-event.deltaY * unit / 500), event.clientX - corner.left, event.clientY - corner.top);
  }, { passive: false });
}

const zoomKeys = view => ({ "+": () => view.zoom(1.5), "=": () => view.zoom(1.5), "-": () => view.zoom(1 / 1.5), f: () => view.fit() });
const zoomButtons = view => html("div", { class: "zoom" },
  html("button", { "aria-label": "Zoom in", onclick: () => view.zoom(1.5) }, "+"),
  html("button", { "aria-label": "Zoom out", onclick: () => view.zoom(1 / 1.5) }, "−"),
  html("button", { onclick: () => view.fit() }, "Fit"));

// A test of a row's text against the filter's words. `a.py:4` does not find `a.py:48`.
function matcher(filter) {
  const patterns = filter.split(/\s+/).filter(Boolean).map(word =>
    new RegExp(word.replace(/[^\w]/g, "\\$&") + (/:\d+$/.test(word) ? "(?!\\d)" : ""), "i"));
  return text => patterns.every(pattern => pattern.test(text));
}
