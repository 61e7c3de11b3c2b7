// The graph after each pass, with the chosen node followed from one to the next.

const MOST_BOXES = 28;

function boxElement({ node, x, y, width, height }) {
  const room = Math.floor((width - 16) / CHARACTER);
  const { what, place, label } = node.origin, aside = node.split || (/^\w+\(/.test(node.arg) ? "" : node.arg);
  const line = cutStart(label ?? fileAndLine(place), room), op = cutEnd(node.op, Math.floor((width - 16) / BOLD_CHARACTER));
  const spare = room - line.length - 1;
  const lines = [
    svg("text", { class: "op", x: 8, y: 16 }, op),
    room - op.length > 4 && svg("text", { class: node.split ? "placement" : "faint", x: width - 8, y: 16, "text-anchor": "end" }, cutEnd(aside, room - op.length - 2)),
    svg("text", { x: 8, y: 30 }, cutEnd(node.type.replaceAll(", ", ","), room)),
    svg("text", { class: "faint", x: 8, y: 43 }, classes(line, spare > 3 && cutEnd(what.replace("gradient", "grad"), spare))),
  ];
  const title = [`#${node.id} ${node.op} ${node.arg}`, classes(node.type, node.placement), classes(what, place, label)].join("\n");
  return svg("g", {
    class: classes("node", node.kind, node.origin.isBackward && "gradient"), role: "option", "data-node": node.id,
    id: `node-${node.id}`, transform: `translate(${x - width / 2} ${y - height / 2})`,
    onclick: () => app.chooseNode(node), ondblclick: () => app.openKernel(),
  }, svg("title", {}, title), svg("rect", { width, height, rx: 6 }), lines);
}

// Arrow tips, operands' numbers, and a stub for a constant or, dashed, for what is not drawn.
function portElements(box) {
  const top = box.y - BOX.height / 2, bottom = top + BOX.height, found = [];
  const text = (x, y, content, anchor) => svg("text", { class: "port", x, y, "text-anchor": anchor }, content);
  for (const edge of box.ports) {
    found.push(svg("path", { class: "tip", d: `M${edge.end} ${top}l-3.5 -6h7z` }));
    if (box.inputs.length > 1 && box.inputs.length <= 8 && !edge.count) found.push(text(edge.end + 5, top - 3, `${edge.operand}`));
    if (edge.from) continue;
    const isConstant = edge.source?.kind === "constant", room = Math.floor(box.width / (box.ports.length + 1) / 5.6);
    const name = isConstant ? cutEnd(edge.source.arg, room) : edge.count ? `${edge.count} more` : `#${edge.source.id}`;
    const ends = { "data-from": edge.source?.id, "data-to": box.node.id };
    found.push(svg("path", { class: isConstant ? "edge" : "edge cut", ...ends, d: `M${edge.end} ${top - 15}v10` }),
      text(edge.end, top - 18, name, "middle"));
  }
  if (box.unread) {
    found.push(svg("path", { class: "edge cut", d: `M${box.unread.start} ${bottom}v10` }),
      text(box.unread.start, bottom + 19, `+${box.unread.count}`, "middle"));
  }
  return found;
}

class GraphView {
  constructor(plan) {
    Object.assign(this, { plan, most: MOST_BOXES, camera: { x: 0, y: 0, scale: 1 } });
    const passes = html("div", { class: "tabs", role: "tablist", "aria-label": "Pass" });
    this.showPass = tabs(passes, plan.passes.map(pass => pass.name), pass => app.go({ pass }));
    const idle = plan.unchanged.length > 0 && html("span", { class: "faint", title: plan.unchanged.join("\n") }, `${plan.unchanged.length} more changed nothing`);
    this.scene = svg("g");
    const pan = (x, y) => () => this.pan(x, y), walk = to => () => app.chooseNode(to() ?? this.node);
    const keys = {
      ArrowUp: walk(() => this.nearest(this.node.sources)), ArrowDown: walk(() => this.nearest(this.node.readers)),
      ArrowLeft: walk(() => this.beside(-1)), ArrowRight: walk(() => this.beside(1)), Enter: () => app.openKernel(),
      ShiftArrowUp: pan(0, 80), ShiftArrowDown: pan(0, -80), ShiftArrowLeft: pan(80, 0), ShiftArrowRight: pan(-80, 0),
    };
    this.focus = svg("svg", { tabindex: 0, role: "listbox", "aria-label": "Graph", onkeydown: event => onKey(event, keys) }, this.scene);
    panAndZoom(this.focus, (x, y) => this.pan(x, y), (factor, x, y) => this.zoom(factor, x, y));
    this.status = html("span", { role: "status" });
    this.more = html("button", { class: "link", onclick: () => this.showMore() }, "Draw more");
    this.element = html("div", { class: "column" }, html("div", { class: "toolbar" }, passes, idle),
      html("div", { class: "canvas" }, this.focus, zoomButtons(this)), html("p", { class: "note" }, this.status, " ", this.more));
    this.list = new Table({
      name: "Nodes",
      columns: [
        { ...NUMBER_COLUMN, from: undefined },
        { title: "Op", width: 70, grow: 3, key: node => node.op, cell: node => named(classes(node.op, node.split)) },
        { title: "Type", grow: 4, width: 70, from: 400, key: node => node.type, cell: node => named(node.type.replaceAll(" ", "")) },
        { ...lineColumn(), grow: 0.1, width: 130 },
      ],
      choose: node => app.chooseNode(node),
      open: () => app.openKernel(),
    });
    this.side = this.list.element;
    new ResizeObserver(() => this.focus.clientWidth && this.node && this.reveal()).observe(this.focus);
  }

  update() {
    const { pass } = app, { node, isExact } = app.followed, isNewGraph = pass !== this.pass;
    this.showPass(pass.index);
    if (isNewGraph) {
      for (const x of pass.nodes) x.text ??= classes(x.op, x.type, x.type.replaceAll(" ", ""), x.placement, x.arg, x.origin.text);
      this.list.setRows(pass.nodes);
    }
    const box = this.layout?.boxOf.get(node);
    const stays = isNewGraph ? this.layout?.boxOf.get(this.node) : box, isOther = node !== this.node;
    Object.assign(this, { pass, node });
    if (isNewGraph || (isOther && !box?.isWhole)) this.draw(stays, Boolean(!isNewGraph && box));
    this.mark();
    this.reveal();
    this.list.show(node);
    const drawn = this.layout.boxOf.size, isAll = drawn >= pass.nodes.filter(x => x.kind !== "constant").length;
    this.more.hidden = isAll;
    this.status.textContent = classes(!isExact && `${app.node.op} has no counterpart here, so its nearest neighbour is chosen.`,
      isAll ? `${counted(pass.nodes.length, "node")}.` : `${drawn} of ${counted(pass.nodes.length, "node")}. Dashed edges lead to the rest.`);
  }

  // Lays out the nodes around the chosen one, which comes to lie where the box `stays` lay.
  draw(stays, isSameGraph) {
    this.layout = layOut(neighbourhood(this.pass, this.node, this.most));
    const { boxes, edges, boxOf } = this.layout, { x, y } = boxOf.get(this.node), { camera } = this;
    for (const box of boxes) box.element = boxElement(box);
    const drawn = edges.filter(edge => edge.from);
    for (const edge of drawn) edge.element = svg("path", { class: "edge", d: edge.path, "data-from": edge.source.id, "data-to": edge.to.node.id });
    this.scene.replaceChildren(svg("g", {}, drawn.map(edge => edge.element)), svg("g", {}, boxes.flatMap(portElements)),
      svg("g", {}, boxes.map(box => box.element)));
    if (!isSameGraph && this.fitting() >= 0.7) this.fit();
    else {
      if (stays) this.pan((stays.x - x) * camera.scale, (stays.y - y) * camera.scale);
      else this.lookAround();
      if (isSameGraph) return;
      // No more is left empty above or below the graph than there must be.
      const spare = this.focus.clientHeight - this.layout.height * this.camera.scale;
      this.pan(0, clamp(this.camera.y, Math.min(spare, 0), Math.max(spare, 0)) - this.camera.y);
      boxOf.get(this.node).inputs.forEach(edge => edge.from && this.reveal(edge.from));
    }
  }

  showMore() {
    this.most *= 2;
    this.draw(this.layout.boxOf.get(this.node), true);
    this.update();
    this.focus.focus();
  }

  mark() {
    const family = new Set(this.pass.family(this.node));
    for (const { node, element } of this.layout.boxes) {
      element.classList.toggle("chosen", node === this.node);
      element.classList.toggle("related", family.has(node));
      element.setAttribute("aria-selected", node === this.node);
    }
    for (const edge of this.layout.edges) edge.element?.classList.toggle("chosen", [edge.source, edge.to.node].includes(this.node));
    this.focus.setAttribute("aria-activedescendant", `node-${this.node.id}`);
  }

  nearest(nodes) {
    const { boxOf } = this.layout, own = boxOf.get(this.node), boxes = nodes.filter(node => boxOf.has(node));
    return best(boxes, node => -Math.hypot(boxOf.get(node).x - own.x, boxOf.get(node).y - own.y)) ?? nodes[0];
  }

  beside(side) {
    const own = this.layout.boxOf.get(this.node);
    const others = [...this.layout.boxOf.values()].filter(box => (box.x - own.x) * side > 1);
    return best(others, box => -Math.abs(box.x - own.x) - 20 * Math.abs(box.y - own.y))?.node;
  }

  pan(x, y) {
    const { camera } = this;
    camera.x += x;
    camera.y += y;
    this.scene.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
  }

  zoom(factor, x = this.focus.clientWidth / 2, y = this.focus.clientHeight / 2) {
    const { camera } = this, by = clamp(camera.scale * factor, 0.03, 3) / camera.scale;
    camera.scale *= by;
    this.pan((camera.x - x) * (by - 1), (camera.y - y) * (by - 1));
  }

  look(x, y, scale) {
    this.camera = { x: this.focus.clientWidth / 2, y: this.focus.clientHeight / 2, scale };
    this.pan(-x * scale, -y * scale);
  }

  // The chosen node with its inputs, if they can then still be read.
  lookAround() {
    const own = this.layout.boxOf.get(this.node), boxes = [own, ...own.inputs.map(edge => edge.from ?? own)];
    const extent = axis => [Math.min(...boxes.map(box => box[axis])), Math.max(...boxes.map(box => box[axis]))];
    const [[left, right], [top, bottom]] = [extent("x"), extent("y")];
    const scale = Math.min(this.focus.clientWidth / (right - left + 1.3 * BOX.width), this.focus.clientHeight / (bottom - top + 3 * BOX.height));
    if (scale < 0.7) this.look(own.x, own.y, 0.8);
    else this.look((left + right) / 2, (top + bottom) / 2, Math.min(scale, 0.9));
  }

  fitting() {
    return Math.min(1, this.focus.clientWidth / this.layout.width, this.focus.clientHeight / this.layout.height);
  }

  fit() {
    this.look(this.layout.width / 2, this.layout.height / 2, this.fitting());
  }

  // Pans no further than it takes to show a box whole.
  reveal(box = this.layout.boxOf.get(this.node)) {
    const { x, y, scale } = this.camera;
    const shift = (middle, size, room) => clamp(middle, Math.min(size * scale / 2 + 32, room / 2), Math.max(room - size * scale / 2 - 32, room / 2)) - middle;
    this.pan(shift(x + box.x * scale, box.width, this.focus.clientWidth), shift(y + box.y * scale, box.height, this.focus.clientHeight));
  }
}
