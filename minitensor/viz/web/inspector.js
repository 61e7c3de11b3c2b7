// The pane with the details of the chosen step or node. It is made anew for each, so it starts at its top.

const MOST_LINKS = 200;
const link = (text, onclick) => html("button", { class: "link", onclick }, text);
const faint = text => text && html("span", { class: "faint" }, ` ${text}`);

function section(title, items, item, kind) {
  const rest = items.length > MOST_LINKS && html("li", { class: "faint" }, `and ${items.length - MOST_LINKS} more`);
  return items.length ? [html("h3", {}, title), html("ul", { class: kind, "aria-label": title }, items.slice(0, MOST_LINKS).map(item), rest)] : [];
}

function frameItem({ place, label, source }) {
  return html("li", { class: "frame" }, placeTag(place, label), html("code", { title: source }, source));
}

function stackSection({ what, stack }) {
  return section(what ? `${what}, called from` : "Called from", stack, frameItem, "stack");
}

const stepItem = step => html("li", {}, link(step.name, () => app.open("kernels", { step: step.id, filter: "" })), faint(duration(step.seconds)));

function nodeItem(node, prefix = "") {
  const onclick = () => app.chooseNode(node, { view: "graph", pass: app.view === "graph" ? app.pass.index : node.pass, filter: "" });
  return html("li", { class: "brief" }, prefix, link(`#${node.id} ${node.op}`, onclick),
    faint(classes(node.kind === "constant" ? node.arg : node.type, node.placement, fileAndLine(node.origin.place))));
}

function tensorItem(tensor, others) {
  return html("li", {}, `${tensor.type} `, faint(classes(bytes(tensor.bytes), REGIONS[tensor.region])),
    others.slice(0, 4).map(step => html("div", {}, link(`${tensor.writer === step ? "from" : "to"} ${step.name}`, () => app.open(app.view, { step: step.id, filter: "" })))));
}

function stepForms(step) {
  const text = name => data.texts[step.forms[name]];
  const code = (name, ...before) => step.forms[name] !== undefined && (() => [...before, html("pre", {}, text(name))]);
  const config = step.isKernel && html("p", { class: "config" }, text("config").replace(/^.*? for /s, "For "));
  return Object.entries({
    Source: code("source", config), Transfers: code("transfers"), Loops: code("loops"), Definition: code("definition"),
    Nodes: () => section("It computes", step.nodes, node => nodeItem(node)),
    Tensors: () => [...section("Reads", step.reads, x => tensorItem(x, x.writer ? [x.writer] : [])),
      ...section("Writes", step.writes, x => tensorItem(x, x.readers))],
  }).filter(([, form]) => form);
}

function stepDetails(step) {
  const figures = Object.entries({
    [step.calls > 1 ? `Time of ${step.calls} calls` : "Time"]: duration(step.seconds),
    Share: step.seconds && percent(step.seconds / app.plan.seconds),
    [`Of ${step.limit} peak`]: step.limit && percent(step.share),
    "GFLOP/s": giga(step.flops), "GB/s": giga(step.bandwidth), [step.kind === "sent" ? "Sends" : "Touches"]: step.bytes && bytes(step.bytes),
  }).filter(([, value]) => value);
  const lines = step.nodes.filter(node => node.kind !== "view").map(node => node.origin.stack.at(-1)).filter(Boolean);
  const key = frame => frame?.label ?? frame?.place, others = new Map(lines.map(frame => [key(frame), frame]));
  others.delete(key(step.origin.stack.at(-1)));

  const forms = stepForms(step), list = html("div", { class: "tabs", role: "tablist", "aria-label": "Form" });
  const form = html("div", { class: "form", tabindex: 0, role: "tabpanel" });
  const show = at => {
    markForm(at);
    form.replaceChildren(...forms[at][1]().filter(Boolean));
    form.scrollTo(0, 0);
  };
  const markForm = tabs(list, forms.map(([name]) => name), at => { app.form = forms[at][0]; show(at); });
  show(Math.max(0, forms.findIndex(([name]) => name === app.form)));
  return [
    html("h2", {}, step.name),
    html("p", {}, html("span", { class: "faint" }, `Step ${step.id} on ${step.devices}. `), step.node && link("Show its node", () => app.open("graph"))),
    html("dl", { class: "figures" }, figures.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)))),
    ...stackSection(step.origin), ...section("Also computes for", [...others.values()], frameItem), list, form,
  ];
}

function nodeDetails(node, pass) {
  const rules = Object.entries(pass.rules).sort((a, b) => b[1] - a[1]), steps = app.plan.stepsOf(node);
  return [
    html("h2", {}, `#${node.id} ${node.op}`),
    html("p", { class: "code" }, classes(node.type, node.placement), faint(node.arg)),
    ...stackSection(node.origin),
    ...section("Computed by", steps, stepItem),
    ...section("Inputs", node.sources, (source, at) => nodeItem(source, `${at}: `)),
    ...section("Readers", node.readers, reader => nodeItem(reader)),
    ...section("Rules that fired in this pass", rules, ([name, times]) => html("li", {}, name, faint(`${times}`))),
  ];
}
