// One run on a lane for each device and stream, with the user's calls under it as a flame chart.

const LANE_HEIGHT = 34, CALL_HEIGHT = 20, AXIS_HEIGHT = 26;

// Each event's start as it was measured, less the time in which no lane worked. That is the
// inspection's own, which runs and times one step after another.
function measuredStarts(events) {
  const starts = new Map();
  let [end, idle] = [Math.min(...events.slice(0, 1).map(event => event.start)), 0];
  for (const event of events.toSorted((a, b) => a.start - b.start)) {
    idle += Math.max(0, event.start - end);
    end = Math.max(end, event.start + event.seconds);
    starts.set(event, event.start - idle);
  }
  const first = starts.values().next().value;
  return events.map(event => starts.get(event) - first);
}

// The time for which at least one of the intervals lasts.
function covered(intervals) {
  let [total, end] = [0, 0];
  for (const interval of intervals.toSorted((a, b) => a.start - b.start)) {
    total += Math.max(0, interval.end - Math.max(end, interval.start));
    end = Math.max(end, interval.end);
  }
  return total;
}

// A row for each depth of the call stack. Neighbouring steps that share a call share its bar.
function callRows(intervals) {
  const rows = [];
  let open = [];
  for (const { step, start, end } of intervals.toSorted((a, b) => a.start - b.start)) {
    const { stack } = step.origin, text = frame => frame.label ?? classes(fileAndLine(frame.place), frame.source);
    const shared = open.findIndex((call, depth) => !stack[depth] || call.text !== text(stack[depth]));
    open = shared < 0 ? open : open.slice(0, shared);
    for (const frame of stack.slice(open.length)) {
      const call = { text: text(frame), step, start: Math.max(start, rows[open.length]?.at(-1).end ?? 0), end };
      (rows[open.length] ??= []).push(call);
      open.push(call);
    }
    for (const call of open) Object.assign(call, { end: Math.max(call.end, end), step: best([call.step, step], x => x.seconds) });
  }
  return rows;
}

class TimelineView {
  constructor(plan) {
    Object.assign(this, { plan, lane: 0 });
    this.events = plan.events.map(([step, start, parts]) =>
      ({ step: plan.steps[step], start, parts, seconds: Math.max(...parts.map(part => part[1])) }));
    if (!this.events.length) {
      this.element = this.focus = message("This plan has no times: it has not run, or its devices are emulated or only count.");
      return;
    }
    const modes = html("div", { class: "tabs", role: "tablist", "aria-label": "Start times" });
    this.showMode = tabs(modes, ["As measured", "As scheduled"], mode => { this.arrange(mode); this.update(); });
    const keys = {
      ArrowLeft: () => this.walk(-1), ArrowRight: () => this.walk(1), Home: () => this.walk(-Infinity), End: () => this.walk(Infinity),
      ArrowUp: () => this.changeLane(-1), ArrowDown: () => this.changeLane(1), Enter: () => app.open("graph"),
      ShiftArrowLeft: () => this.pan(80), ShiftArrowRight: () => this.pan(-80),
    };
    this.drawing = svg("svg", { width: "100%" });
    this.focus = html("div", { class: "chart", tabindex: 0, role: "application", "aria-label": "Timeline", onkeydown: event => onKey(event, keys) }, this.drawing);
    panAndZoom(this.drawing, (x, y) => { this.focus.scrollTop -= y; this.pan(x); }, (factor, x) => this.zoom(factor, x));
    this.note = html("p", { class: "note" });
    const legend = [swatch("kernel", "kernel"), swatch("gradient", "gradient"), swatch("sent", "collective")];
    this.list = new KernelsView(plan).list;  // what its filter leaves out is dimmed on the lanes
    this.element = html("div", { class: "column" }, html("div", { class: "toolbar" }, modes, legend, zoomButtons(this)),
      this.focus, this.note, this.list.element);
    this.arrange(+plan.overlaps);
    new ResizeObserver(() => this.draw()).observe(this.focus);
  }

  arrange(mode) {
    const measured = measuredStarts(this.events);
    const lanes = this.plan.lanes.map(([device, stream]) => ({ device, stream, intervals: [] }));
    const whole = this.events.map(({ step, parts }, at) => {
      const own = parts.map(([lane, seconds, scheduled]) => {
        const start = mode ? scheduled : measured[at], interval = { step, start, end: start + seconds };
        lanes[lane].intervals.push(interval);
        return interval;
      });
      return { step, start: best(own, x => -x.start).start, end: best(own, x => x.end).end };
    });
    const name = lane => `${lane.device.includes(":") ? lane.device : `${lane.device}:0`} ${lane.stream}`;
    this.lanes = lanes.sort((a, b) => name(a).localeCompare(name(b), "en", { numeric: true }));
    for (const lane of lanes) lane.busy = covered(lane.intervals.sort((a, b) => a.start - b.start));
    [this.calls, this.length] = [callRows(whole), best(whole, interval => interval.end).end];
    [this.from, this.to] = [0, this.length];
    const devices = [...Map.groupBy(lanes, lane => lane.device).values()];
    const busy = sum(devices, own => covered(own.flatMap(lane => lane.intervals))), room = devices.length * this.length;
    this.note.textContent = classes(`${duration(this.length)}. Devices are idle for ${percent(Math.max(0, +(1 - busy / room).toFixed(6)))} of it,`,
      `and overlap two streams for ${percent(Math.max(0, +((sum(lanes, lane => lane.busy) - busy) / room).toFixed(6)))}.`,
      mode ? "A prediction: the measured times, with the plan's own order and waits."
        : "The fastest run, timed one step after another, without the time between them.",
      mode && !this.plan.overlaps && devices.length > 1 && "It is for separate devices: these share their cores, and take turns.",
      this.plan.isCut && `Only the first ${counted(this.events.length, "step")} are drawn.`);
    this.showMode(mode);
  }

  update() {
    if (!this.lanes) return;
    const own = lane => lane.intervals.find(interval => interval.step === app.step);
    if (this.interval?.step !== app.step || !this.lanes[this.lane].intervals.includes(this.interval)) {
      if (!own(this.lanes[this.lane])) this.lane = Math.max(0, this.lanes.findIndex(own));
      this.interval = own(this.lanes[this.lane]);
    }
    const { start, end } = this.interval ?? {}, span = this.to - this.from;
    if (end < this.from || start > this.to) this.setRange((start + end - span) / 2, span);
    else this.draw();
    const top = AXIS_HEIGHT + this.lane * LANE_HEIGHT;
    this.focus.scrollTop = clamp(this.focus.scrollTop, top + LANE_HEIGHT - this.focus.clientHeight, top - AXIS_HEIGHT);
    this.list.show(app.step);
  }

  choose(lane, interval) {
    Object.assign(this, { lane, interval });
    app.chooseStep(interval.step);
  }

  walk(by) {
    const { intervals } = this.lanes[this.lane];
    this.choose(this.lane, intervals[clamp(intervals.indexOf(this.interval) + by, 0, intervals.length - 1)]);
  }

  changeLane(by) {
    const lane = clamp(this.lane + by, 0, this.lanes.length - 1), start = this.interval?.start ?? 0;
    this.choose(lane, best(this.lanes[lane].intervals, interval => -Math.abs(interval.start - start)));
  }

  get left() {
    return this.focus.clientWidth < 560 ? 104 : 150;
  }

  get pixelsPerSecond() {
    return Math.max(this.focus.clientWidth - this.left - 12, 1) / (this.to - this.from);
  }

  setRange(from, span) {
    this.from = clamp(from, 0, this.length - span);
    this.to = this.from + span;
    this.draw();
  }

  pan(x) {
    this.setRange(this.from - x / this.pixelsPerSecond, this.to - this.from);
  }

  // Around the point `x`, or else the chosen step.
  zoom(factor, x) {
    if (!this.lanes) return;
    const span = this.to - this.from, wanted = clamp(span / factor, Math.min(1e-6, this.length), this.length);
    const middle = this.interval ? (this.interval.start + this.interval.end) / 2 : this.from + span / 2;
    const fixed = clamp(x === undefined ? middle : this.from + (x - this.left) / this.pixelsPerSecond, this.from, this.to);
    this.setRange(fixed - (fixed - this.from) * wanted / span, wanted);
  }

  fit() {
    if (this.lanes) this.setRange(0, this.length);
  }

  draw() {
    if (!this.focus.clientWidth) return;
    const { left, pixelsPerSecond } = this, right = this.focus.clientWidth - 12, found = new Set(this.list.rows);
    const x = time => clamp(left + (time - this.from) * pixelsPerSecond, left, right);
    const outline = (interval, y, height) => ({ x: x(interval.start), y, width: Math.max(x(interval.end) - x(interval.start), 1), height });
    const bars = (intervals, y, height, choose) => {
      let reached = -1;  // bars that would fall on one pixel are drawn once
      return intervals.filter(({ start, end }) => end >= this.from && start <= this.to).map(interval => {
        const box = outline(interval, y, height), { step } = interval, text = interval.text ?? step.name;
        if (box.x + box.width - reached < 0.5) return null;
        reached = box.x + box.width;
        const room = Math.floor((box.width - 6) / CHARACTER);
        const kind = interval.text ? "call" : classes(step.kind, !found.has(step) && "other");
        return svg("g", { class: `interval ${kind}`, "data-step": step.id, onclick: () => choose(interval) },
          svg("title", {}, classes(`${text}\n${duration(interval.end - interval.start)}`, !interval.text && step.origin.place)),
          svg("rect", box), room > 2 && svg("text", { x: box.x + 4, y: y + height / 2 + 4 }, cutEnd(text, room)));
      });
    };
    const callsTop = AXIS_HEIGHT + this.lanes.length * LANE_HEIGHT + 14, height = callsTop + this.calls.length * CALL_HEIGHT + 8;
    const marks = ticks(this.from, this.to, (right - left) / 90), [unit, name] = this.to < 1e-3 ? [1e-6, "µs"] : [1e-3, "ms"];
    const axis = marks.map(time => svg("g", {}, svg("line", { class: "grid", x1: x(time), x2: x(time), y1: 8, y2: height }),
      x(time) < right - 50 && svg("text", { class: "faint", x: x(time) + 4, y: 17 }, `${+(time / unit).toPrecision(8)} ${name}`)));
    const lanes = this.lanes.map((lane, at) => {
      const y = AXIS_HEIGHT + at * LANE_HEIGHT, busy = percent(lane.busy / this.length);
      return svg("g", { class: "track", "aria-label": `${lane.device} ${lane.stream}` },
        svg("text", { x: 12, y: y + 13, "font-weight": 700 }, lane.device),
        svg("text", { class: "faint", x: 12, y: y + 26 }, `${lane.stream} ${busy}${left > 104 ? " busy" : ""}`),
        svg("rect", { class: "lane", x: left, y: y + 2, width: right - left, height: LANE_HEIGHT - 4 }),
        bars(lane.intervals, y + 2, LANE_HEIGHT - 4, interval => this.choose(at, interval)));
    });
    const calls = this.calls.map((row, depth) =>
      svg("g", {}, bars(row, callsTop + depth * CALL_HEIGHT, CALL_HEIGHT - 2, call => app.chooseStep(call.step))));
    const isSeen = this.interval?.end >= this.from && this.interval.start <= this.to;
    this.drawing.setAttribute("height", height);
    this.drawing.replaceChildren(svg("g", {}, axis, lanes, calls,
      svg("text", { x: 12, y: callsTop + 13, "font-weight": 700 }, "Call stack"),
      isSeen && svg("rect", { class: "marker", ...outline(this.interval, AXIS_HEIGHT + this.lane * LANE_HEIGHT + 1, LANE_HEIGHT - 2) })));
  }
}
