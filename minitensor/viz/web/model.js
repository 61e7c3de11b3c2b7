// The data that plan.py wrote, as objects that point at each other.

const data = JSON.parse($("data").textContent);
const HEAVY = new Set(["DOT", "ATTENTION", "REDUCE", "SCAN", "SORT", "SCATTER", "CUSTOM_KERNEL", "LOOP"]);
const VIEWS = new Set(["RESHAPE", "EXPAND", "PERMUTE", "FLIP", "PAD", "SHRINK", "WINDOW", "ON", "MULTI", "RESULT", "ANYWHERE"]);
const KINDS = { RESHARD: "sent", EXCHANGE: "sent", BUFFER: "input", PARAM: "input", CONST: "constant" };

function planName({ request: { name, place, is_replay } }) {
  return is_replay ? name : `${name} at ${fileAndLine(place)}`;
}
const planSeconds = plan => (plan.steps.some(step => step.seconds) ? sum(plan.steps, step => step.seconds) : null);

function readOrigin([op, isBackward, lines, labels]) {
  const frames = lines.map(([place, source]) => ({ place: data.texts[place], source: data.texts[source] }));
  const stack = [...frames, ...labels.map(label => ({ place: "", label, source: "" }))];
  const what = classes(op, isBackward && op && "gradient");
  const text = classes(what, ...stack.map(frame => frame.label ?? frame.place));
  return { what, isBackward, stack, text, place: frames.at(-1)?.place ?? "", label: labels.at(-1) };
}

// The graph after one pass. A node's `number` says which node, as written, it has come from.
class Pass {
  constructor(index, name, rules, nodes) {
    Object.assign(this, { index, name, rules, nodes });
    nodes.forEach(node => node.sources.forEach(source => source.readers.at(-1) === node || source.readers.push(node)));
    this.families = Map.groupBy(nodes.filter(node => node.number >= 0), node => node.number);
  }

  family(node) {
    return this.families.get(node.number) ?? [];
  }
}

class Plan {
  constructor(raw) {
    Object.assign(this, raw, { name: planName(raw), seconds: planSeconds(raw), depth: 0 });
    this.origins = raw.origins.map(readOrigin);
    this.unchanged = raw.passes.filter(pass => !pass.nodes).map(pass => pass.name);
    this.passes = raw.passes.filter(pass => pass.nodes)
      .map(({ name, rules, nodes }, index) => new Pass(index, name, rules, this.readNodes(nodes, index)));
    this.last = this.passes.at(-1);
    this.tensors = raw.tensors.map((tensor, id) => ({ ...tensor, id, readers: [] }));
    this.steps = raw.steps.map((step, id) => this.readStep(step, id));
    this.passes.push(this.schedule = this.kernelGraph());
  }

  readNodes(rows, pass) {
    const nodes = [];
    for (const [id, row] of rows.entries()) {
      const [op, type, placement, arg] = row.slice(0, 4).map(text => data.texts[text]);
      const kind = KINDS[op] ?? (HEAVY.has(op) ? "heavy" : VIEWS.has(op) ? "view" : "");
      nodes.push({ id, pass, op, type, placement, split: /[SP]/.test(placement) ? placement : "", arg, kind, origin: this.origins[row[4]], number: row[5],
        sources: row[6].map(source => nodes[source]), readers: [], steps: [] });
    }
    return nodes;
  }

  readStep(raw, id) {
    const step = { ...raw, id, origin: this.origins[raw.origin], nodes: raw.nodes.map(at => this.last.nodes[at]) };
    [step.reads, step.writes] = [raw.reads, raw.writes].map(ids => ids.map(at => this.tensors[at]));
    step.reads.forEach(tensor => tensor.readers.push(step));
    step.writes.forEach(tensor => { tensor.writer = step; });
    step.nodes.forEach(node => node.steps.push(step));
    step.node = best(step.nodes, node => 2 * (node.number === step.number) + Plan.weight(node) / 2);
    step.isKernel = step.call === "Kernel";
    step.kind = step.call === "Exchange" ? "sent" : step.origin.isBackward ? "gradient" : "";
    step.depth = (this.depth += step.nesting) - (step.nesting > 0);  // how many loops it lies in
    const rate = count => (step.seconds && count ? count * step.calls / step.seconds : null);
    [step.flops, step.bandwidth] = [rate(step.operations), rate(step.bytes)];
    if (step.peaks && step.seconds) {
      const shares = [step.flops / step.peaks[0], step.bandwidth / step.peaks[1]];
      [step.share, step.limit] = [Math.max(...shares), shares[0] >= shares[1] ? "FMA" : "mem"];
    }
    step.text = classes(step.name, step.devices, step.origin.text, ...new Set(step.nodes.map(node => node.origin.place)));
    return step;
  }

  // Which of several nodes says most: a product or collective, then arithmetic, then a view.
  static weight(node) {
    return { heavy: 3, sent: 2.5, "": 2, input: 1 }[node.kind] ?? 0;
  }

  // What fusing and ordering made, as one more graph: its nodes are the inputs and the steps.
  kernelGraph() {
    const pass = this.passes.length, nodes = [], makers = new Map();
    const add = (tensors, fields) => {
      const node = { id: nodes.length, pass, placement: "", arg: "", number: -1, readers: [], steps: [], ...fields };
      node.type = tensors.map(tensor => tensor.type).join(" ");
      tensors.forEach(tensor => makers.set(tensor, node));
      nodes.push(node);
      return node;
    };
    const nowhere = readOrigin(["", false, [], []]);
    for (const step of this.steps) {
      const sources = step.reads.map(tensor => makers.get(tensor)
        ?? add([tensor], { op: "PARAM", arg: `input ${tensor.slot}`, kind: "input", origin: nowhere, sources: [] }));
      const kind = step.isKernel ? "heavy" : step.kind === "sent" ? "sent" : "";
      step.asNode = add(step.writes, { op: step.name, kind, origin: step.origin, sources, step, steps: [step] });
    }
    return new Pass(pass, "fuse and order", {}, nodes);
  }

  // The node of `pass` that `node` became or came from. If it has none, that of its nearest
  // source or reader, and `isExact` is false.
  follow(node, pass) {
    if (pass.index === node.pass) return { node, isExact: true };
    if (pass === this.schedule) {
      const [step] = this.stepsOf(node), input = pass.nodes.find(x => x.kind === "input" && x.arg === node.arg);
      if (step || input) return { node: step?.asNode ?? input, isExact: true };
    } else if (node.step?.node) return this.follow(node.step.node, pass);
    const seen = new Set([node]);
    for (const near of seen) {
      const found = pass === this.schedule ? this.stepsOf(near)[0]?.asNode : this.counterpart(near, pass);
      if (found) return { node: found, isExact: near === node };
      [...near.sources, ...near.readers].filter(x => x.kind !== "constant" || near === node).forEach(x => seen.add(x));
    }
    return { node: pass.nodes.at(-1), isExact: false };
  }

  counterpart(node, pass) {
    if (node.kind === "input" || node.kind === "constant") {
      return pass.nodes.find(x => x.kind === node.kind && x.arg === node.arg && (x.kind === "input" || x.type === node.type));
    }
    const alike = family => family.filter(x => x.op === node.op);
    const position = alike(this.passes[node.pass].family(node)).indexOf(node), family = pass.family(node);
    const same = alike(family), sameKind = family.filter(x => x.kind === node.kind);
    return same[Math.min(position, same.length - 1)]
      ?? best(sameKind.length ? sameKind : family, x => (x.kind === "sent" ? 1 : Plan.weight(x)));
  }

  // The steps that compute a node of any pass. A cheap one may be computed in several.
  stepsOf(node) {
    if (node.steps.length || node.pass >= this.last.index || node.number < 0) return node.steps;
    const own = this.counterpart(node, this.last)?.steps ?? [];
    return [...new Set([...own, ...this.last.family(node).flatMap(x => x.steps)])];
  }

  // The user's calls as a tree, in rows: each after its caller, and the costliest first.
  callRows() {
    const root = { inner: new Map(), depth: -1, text: "" }, rows = [];
    for (const step of this.steps) {
      let call = root;
      for (const frame of step.origin.stack) {
        const key = frame.label ?? frame.place, text = classes(call.text, key);
        if (!call.inner.has(key)) call.inner.set(key, { ...frame, text, depth: call.depth + 1, inner: new Map(), steps: [] });
        call = call.inner.get(key);
        call.steps.push(step);
      }
    }
    for (const pending = [root]; pending.length;) {
      const call = pending.pop();
      if (call !== root) rows.push(Object.assign(call, { id: rows.length }));
      for (const inner of call.inner.values()) inner.seconds = sum(inner.steps, step => step.seconds);
      pending.push(...[...call.inner.values()].reverse().sort((a, b) => a.seconds - b.seconds));
    }
    return rows;
  }
}
