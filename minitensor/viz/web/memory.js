// The bytes that are alive on a device during each step, and the tensors that they belong to.

const REGIONS = { input: "input", output: "output", arena: "temporary" };
const PLOT = { left: 66, right: 14, top: 22, bottom: 22 };

// For each region, the bytes alive on a device during each step.
function usage(plan, device) {
  const changes = Object.fromEntries(Object.keys(REGIONS).map(region => [region, Array(plan.steps.length + 1).fill(0)]));
  for (const { region, first, last, bytes, devices } of plan.tensors) {
    if (!devices.includes(device)) continue;
    changes[region][first] += bytes;
    changes[region][last + 1] -= bytes;
  }
  const regions = Object.entries(changes).map(([region, own]) => {
    let alive = 0;
    return { region, alive: own.slice(0, -1).map(change => (alive += change)) };
  });
  const totals = plan.steps.map((_, at) => sum(regions, ({ alive }) => alive[at]));
  return { device, regions, totals, peak: totals.indexOf(best(totals, total => total)) };
}

class MemoryView {
  constructor(plan) {
    this.plan = plan;
    const devices = [...new Set(plan.tensors.flatMap(tensor => tensor.devices))].map(device => usage(plan, device));
    if (!devices.length) {
      this.element = this.focus = message("This plan holds no memory.");
      return;
    }
    const maker = tensor => tensor.writer ?? tensor.readers[0];
    for (const tensor of plan.tensors) {
      tensor.name = tensor.writer?.name ?? `input ${tensor.slot} of ${maker(tensor).name}`;
      tensor.text = classes(tensor.name, tensor.type, tensor.type.replaceAll(" ", ""), REGIONS[tensor.region], maker(tensor).origin.text);
    }
    const life = tensor => `${tensor.first}–${tensor.last}`;
    this.list = new Table({
      name: "Tensors",
      columns: [
        { title: "Size", width: 84, isNumber: true, key: x => x.bytes, cell: x => bar(x.bytes / this.list.all[0].bytes, bytes(x.bytes)) },
        { title: "Tensor", width: 90, grow: 3, key: x => x.type, cell: x => html("span", { title: x.type }, swatch(x.region, x.type.replaceAll(" ", ""))) },
        { title: "Written by", width: 80, grow: 4, from: 460, key: x => x.name, cell: x => named(x.name) },
        lineColumn(tensor => maker(tensor).origin),
        { title: "Steps", width: 84, isNumber: true, from: 780, key: x => x.last - x.first, cell: life },
      ],
      choose: tensor => {
        this.tensor = tensor;
        app.chooseStep(maker(tensor));
      },
      open: () => app.open("graph"),
    });
    const fullest = best(devices, ({ totals, peak }) => totals[peak]);
    const choice = html("select", { "aria-label": "Device", onchange: () => this.look(devices[choice.selectedIndex]) },
      devices.map(({ device }) => html("option", {}, device)));
    choice.selectedIndex = devices.indexOf(fullest);
    const move = by => () => this.moveTo(this.at + by);
    const keys = { ArrowLeft: move(-1), ArrowRight: move(1), PageUp: move(-20), PageDown: move(20), Home: move(-Infinity), End: move(Infinity) };
    const point = event => event.buttons === 1 && this.moveTo(Math.floor(
      (event.clientX - this.focus.getBoundingClientRect().left - PLOT.left) / this.stepWidth));
    this.focus = html("div", {
      class: "memory", tabindex: 0, role: "slider", "aria-label": "Step", "aria-valuemin": 0, "aria-valuemax": plan.steps.length - 1,
      onkeydown: event => onKey(event, keys), onpointerdown: point, onpointermove: point,
    });
    this.toPeak = html("button", { onclick: () => this.moveTo(this.usage.peak) });
    this.status = html("div", { class: "toolbar", role: "status" });
    this.element = html("div", { class: "column" },
      html("div", { class: "toolbar" }, choice, this.toPeak, Object.entries(REGIONS).map(([region, name]) => swatch(region, name))),
      this.focus, this.status, this.list.element);
    this.look(fullest);
    new ResizeObserver(() => this.draw()).observe(this.focus);
  }

  get stepWidth() {
    return (this.focus.clientWidth - PLOT.left - PLOT.right) / this.plan.steps.length;
  }

  look(usage, at = usage.peak) {
    Object.assign(this, { usage, at });
    const alive = this.plan.tensors.filter(x => x.first <= at && at <= x.last && x.devices.includes(usage.device));
    this.list.setRows(alive.sort((a, b) => b.bytes - a.bytes));
    const where = `${at === usage.peak ? "the peak, " : ""}step ${at}`, { name } = this.plan.steps[at];
    const text = `${bytes(usage.totals[at])} in ${counted(alive.length, "tensor")} alive at ${where}`;
    this.status.replaceChildren(html("b", {}, text), html("span", { class: "faint code" }, name));
    this.toPeak.textContent = `Peak: ${bytes(usage.totals[usage.peak])}`;
    this.focus.setAttribute("aria-valuenow", at);
    this.focus.setAttribute("aria-valuetext", text);
    this.draw();
  }

  moveTo(at) {
    this.look(this.usage, clamp(at, 0, this.plan.steps.length - 1));
    this.tensor = null;
    app.chooseStep(this.plan.steps[this.at]);
  }

  update() {
    this.list?.show(this.tensor);
    if (this.list) this.draw();
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.focus, { device, regions, totals, peak } = this.usage;
    if (!width) return;
    const reserved = this.plan.reserved[device], most = Math.max(reserved, totals[peak]), bottom = height - PLOT.bottom;
    const x = step => PLOT.left + step * this.stepWidth, y = size => bottom - (bottom - PLOT.top) * size / most;
    const level = (size, kind) => svg("line", { class: kind, x1: PLOT.left, x2: width - PLOT.right, y1: y(size), y2: y(size) });
    let below = totals.map(() => 0);
    const areas = regions.map(({ region, alive }) => {
      const corners = sizes => sizes.flatMap((size, at) => [`${x(at)},${y(size)}`, `${x(at + 1)},${y(size)}`]);
      const lower = corners(below).reverse();
      below = below.map((size, at) => size + alive[at]);
      return svg("polygon", { class: `area ${region}`, points: [...corners(below), ...lower].join(" ") });
    });
    const life = this.list.all.includes(this.tensor) && this.tensor, isLeft = x(peak) > width / 2;
    this.focus.replaceChildren(svg("svg", { width, height },
      ticks(0, most, 4).flatMap(size => [level(size, "grid"), svg("text", { class: "faint", x: PLOT.left - 6, y: y(size) + 4, "text-anchor": "end" }, bytes(size))]),
      ticks(0, totals.length - 0.5, width / 90).filter(Number.isInteger).map(step =>
        svg("text", { class: "faint", x: x(step + 0.5), y: height - 6, "text-anchor": "middle" }, step ? `${step}` : "step 0")),
      areas, level(reserved, "reserved"),
      svg("text", { class: "faint", x: isLeft ? PLOT.left + 4 : width - PLOT.right, y: y(reserved) - 6, "text-anchor": isLeft ? "start" : "end" }, `${bytes(reserved)} allocated`),
      life && svg("line", { class: "marker", x1: x(life.first), x2: x(life.last + 1), y1: bottom + 3, y2: bottom + 3 }),
      svg("circle", { class: "peak", cx: x(peak + 0.5), cy: y(totals[peak]), r: 3.5 }),
      svg("line", { class: "marker", x1: x(this.at + 0.5), x2: x(this.at + 0.5), y1: PLOT.top - 8, y2: bottom })));
  }
}
