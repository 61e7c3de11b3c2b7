// The state of the page, which is kept after the # of its address, so that Back and reloading work.
//
// `node` is the node that the user chose, as "pass.id". Each pass shows what that node is there.

const VIEW_CLASSES = { kernels: KernelsView, graph: GraphView, timeline: TimelineView, memory: MemoryView, lines: LinesView };
const VIEW_NAMES = Object.keys(VIEW_CLASSES);

const app = {
  state: {},
  form: "Source",

  get view() {
    return this.state.view;
  },

  // Makes sense of any address: what it lacks or gets wrong has its default.
  read(given) {
    const index = data.plans[+given.plan] ? +given.plan : data.main;
    if (index !== this.state.plan) [this.plan, this.views] = [new Plan(data.plans[index]), {}];
    const { plan } = this, [home, id] = `${given.node}`.split(".").map(Number);
    this.step = plan.steps[+given.step] ?? best(plan.steps, step => step.seconds ?? step.operations);
    this.node = plan.passes[home]?.nodes[id] ?? this.step?.node ?? this.step?.asNode ?? plan.passes[0].nodes.at(-1);
    this.pass = plan.passes[+given.pass] ?? plan.passes[0];
    this.followed = plan.follow(this.node, this.pass);
    this.state = {
      plan: index, view: VIEW_NAMES.includes(given.view) ? given.view : "kernels", pass: this.pass.index,
      node: `${this.node.pass}.${this.node.id}`, step: this.step?.id, filter: given.filter ?? "",
    };
  },

  // A jump can be undone with Back. A move within a view cannot, or Back would be of no use.
  go(changes, isJump = false) {
    this.read({ ...this.state, ...changes });
    const address = `#${new URLSearchParams(this.state)}`;
    if (isJump) location.hash = address;
    else location.replace(address);
    this.render();
  },

  chooseStep(step) {
    this.go(step === this.step ? {} : { step: step.id, node: undefined });
  },

  chooseNode(node, changes) {
    const steps = this.plan.stepsOf(node), step = steps.includes(this.step) ? this.step : steps[0] ?? this.step;
    this.go({ node: `${node.pass}.${node.id}`, step: step?.id, ...changes }, Boolean(changes));
    if (changes) this.current.focus.focus();
  },

  open(view, changes = {}) {
    const isOwn = !("step" in changes) || this.plan.stepsOf(this.node).includes(this.plan.steps[changes.step]);
    this.go({ view, filter: view === this.view ? this.state.filter : "", ...(isOwn ? {} : { node: undefined }), ...changes }, true);
    if (changes.filter) this.current.list.chooseAt(0);
    this.current.focus.focus();
  },

  openKernel() {
    const steps = this.plan.stepsOf(this.followed.node);
    if (steps.length) this.open("kernels", { step: (steps.includes(this.step) ? this.step : steps[0]).id });
  },

  render() {
    const { state, plan } = this, view = this.views[state.view] ??= new VIEW_CLASSES[state.view](plan);
    if (view !== this.current) {
      $("view").replaceChildren((this.current = view).element);
      $("inspector").replaceChildren(...(view.side ? [view.side] : []));
      this.subject = null;
    }
    $("plans").value = state.plan;
    this.showTab(VIEW_NAMES.indexOf(state.view));
    document.title = `${plan.name} · ${fileAndLine(data.script)} · minitensor`;
    $("summary").textContent = $("summary").title = summary(plan);
    this.inspect(view.side ? this.followed.node : this.step);
    view.list?.setFilter(state.filter);
    view.update();
    const { rows = [], all = [] } = view.list ?? {};
    if ($("filter").value !== state.filter) $("filter").value = state.filter;
    $("filter").disabled = !view.list;
    $("count").textContent = state.filter.trim() ? `${rows.length} of ${all.length}` : "";
  },

  inspect(subject) {
    if (subject === this.subject && this.pass === this.inspectedPass) return;
    [this.subject, this.inspectedPass] = [subject, this.pass];
    $("inspector").querySelector(".details")?.remove();
    if (subject) $("inspector").append(html("div", { class: "details" }, this.current.side ? nodeDetails(subject, this.pass) : stepDetails(subject)));
  },
};

function summary(plan) {
  const sent = plan.steps.filter(step => step.kind === "sent"), peaks = best(plan.steps, step => step.peaks?.[0] ?? 0)?.peaks;
  return [
    counted(sum(plan.steps, step => step.isKernel), "kernel"),
    sent.length && `${counted(sent.length, "collective")} sending ${bytes(sum(sent, step => step.bytes))}`,
    plan.seconds && `${duration(plan.seconds)}${plan.runs > 1 ? `, each step at its best of ${plan.runs} runs` : " in its only run, which was cold"}`,
    peaks && `peaks ${giga(peaks[0])} GFLOP/s and ${giga(peaks[1])} GB/s`,
  ].filter(Boolean).join(" · ");
}

function planOptions() {
  const option = (plan, value) => {
    const alike = data.plans.filter(other => planName(other) === planName(plan));
    const isFirst = plan.request.is_replay && plan.runs === 1 && alike.length > 1 && alike[0] === plan;
    const facts = [duration(planSeconds(plan)), counted(plan.runs, "run"), counted(plan.steps.length, "step")];
    return html("option", { value }, `${planName(plan)}${isFirst ? ", first call" : ""}: ${facts.filter(Boolean).join(", ")}`);
  };
  const options = data.plans.map(option), isSteady = (_, at) => at === data.main || data.plans[at].runs > 1;
  const groups = { Main: options.filter(isSteady), "Run once": options.filter((x, at) => !isSteady(x, at)) };
  const dropped = data.plansMade - data.plans.length;
  return [...Object.entries(groups).filter(([, own]) => own.length).map(([label, own]) => html("optgroup", { label }, own)),
    ...(dropped ? [html("option", { disabled: "" }, `${counted(dropped, "older plan")} not kept`)] : [])];
}

function switchTheme() {
  const root = document.documentElement, preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? preferred) === "dark" ? "light" : "dark";
}

function start() {
  $("written").textContent = `${fileAndLine(data.script)}, ${new Date(data.written).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" })}`;
  $("theme").onclick = switchTheme;
  $("help").onclick = () => $("keys").showModal();
  if (!data.plans.length) {
    $("plans").hidden = $("search").hidden = true;
    $("view").append(message(html("h2", {}, "Nothing was computed"),
      "Tensors are lazy, and none was read while VIZ was on. Call realize(), numpy() or item() on a result."));
    return;
  }
  $("plans").append(...planOptions());
  $("plans").onchange = () => app.go({ plan: $("plans").value, step: undefined, node: undefined, filter: "" }, true);
  app.showTab = tabs($("tabs"), VIEW_NAMES.map(name => name[0].toUpperCase() + name.slice(1)), at => app.open(VIEW_NAMES[at]));
  const setFilter = filter => {
    app.go({ filter });
    if (filter.trim()) app.current.list.chooseAt(0);
  };
  const toList = () => app.current.list.element.focus();
  $("filter").oninput = () => setFilter($("filter").value);
  $("filter").onkeydown = event => onKey(event, { Enter: toList, ArrowDown: toList, Escape: () => { setFilter(""); toList(); } });

  const turn = by => () => app.view === "graph" && app.go({ pass: clamp(app.pass.index + by, 0, app.plan.passes.length - 1) });
  const keys = {
    ...Object.fromEntries(VIEW_NAMES.map((name, at) => [at + 1, () => app.open(name)])),
    "[": turn(-1), "]": turn(1), "/": () => $("filter").select(), Escape: () => setFilter(""), t: switchTheme, "?": $("help").onclick,
  };
  document.onkeydown = event => {
    if (!event.target.closest("input, select, dialog")) onKey(event, { ...keys, ...(app.current.zoom ? zoomKeys(app.current) : {}) });
  };
  const load = () => {
    app.read(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
    app.render();
    app.current.focus.focus({ preventScroll: true });
  };
  addEventListener("hashchange", () => location.hash === `#${new URLSearchParams(app.state)}` || load());
  load();
}

start();
