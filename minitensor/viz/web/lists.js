// The two views that are one list each: the kernels, and the user's lines.
//
// A view has an `element`, a `focus` that takes the keys, a `list` that the filter applies to, and
// `update()`, which shows the present state.

const giga = rate => (rate ? (rate / 1e9).toFixed(1) : "");
const named = text => html("span", { title: text }, text);
const NUMBER_COLUMN = { title: "#", width: 48, isNumber: true, from: 460, key: row => row.id, cell: row => `${row.id}` };
const lineColumn = (origin = row => row.origin) => ({
  title: "Line", width: 132, grow: 2, keepsWidth: true, key: row => classes(origin(row).place, origin(row).label),
  cell: row => placeTag(origin(row).place, origin(row).label),
});

class KernelsView {
  constructor(plan) {
    const slowest = best(plan.steps, step => step.seconds)?.seconds;
    this.list = new Table({
      name: "Kernels",
      columns: [
        NUMBER_COLUMN,
        { title: "Kernel or collective", width: 130, grow: 5, key: step => step.name, cell: step => [html("span", { class: "faint" }, "│ ".repeat(step.depth)), named(step.name)] },
        lineColumn(),
        { title: "Time", width: 84, isNumber: true, key: step => step.seconds, cell: step => bar(step.seconds / slowest, duration(step.seconds)) },
        { title: "Of peak", width: 104, isNumber: true, from: 600, key: step => step.share,
          help: "The share of this machine's peak, of multiply-adds or of memory, whichever is nearer. Data in cache can pass 100%",
          cell: step => step.limit && bar(step.share, [percent(step.share), html("span", { class: "faint" }, ` ${step.limit}`)]) },
        { title: "GFLOP/s", width: 80, isNumber: true, from: 780, key: step => step.flops, cell: step => giga(step.flops) },
        { title: "GB/s", width: 62, isNumber: true, from: 780, key: step => step.bandwidth, cell: step => giga(step.bandwidth) },
        { title: "Bytes", width: 76, isNumber: true, from: 1000, key: step => step.bytes, cell: step => bytes(step.bytes) },
        { title: "Devices", width: 110, from: 1000, key: step => step.devices, cell: step => step.devices },
      ],
      choose: step => app.chooseStep(step),
      open: () => app.open("graph"),
    });
    this.list.setRows(plan.steps);
    this.element = this.focus = this.list.element;
  }

  update() {
    this.list.show(app.step);
  }
}

class LinesView {
  constructor(plan) {
    const place = call => html("div", { style: `padding-left: ${2 * Math.min(call.depth, 8)}ch` }, placeTag(call.place, call.label));
    this.list = new Table({
      name: "Lines",
      columns: [
        { title: "Line", width: 170, grow: 2, cell: place },
        { title: "Source", grow: 5, from: 460, cell: call => named(call.source) },
        { title: "Time", width: 84, isNumber: true, cell: call => duration(plan.seconds && call.seconds) },
        { title: "Share", width: 72, isNumber: true, cell: call => plan.seconds && bar(call.seconds / plan.seconds, percent(call.seconds / plan.seconds)) },
        { title: "Steps", width: 56, isNumber: true, from: 600, cell: call => `${call.steps.length}` },
      ],
      choose: call => {
        this.call = call;
        app.chooseStep(best(call.steps, step => step.seconds));
      },
      open: call => app.open("kernels", { filter: call.label ?? fileAndLine(call.place) }),
    });
    this.list.setRows(plan.callRows());
    this.focus = this.list.element;
    const note = "Each line has the time of all that it calls, gradients included. Enter lists its kernels.";
    this.element = html("div", { class: "column" }, this.focus, html("p", { class: "note" }, note));
  }

  update() {
    const hasStep = call => call?.steps.includes(app.step);
    this.list.show(hasStep(this.call) ? this.call : this.list.all.findLast(hasStep));
  }
}
