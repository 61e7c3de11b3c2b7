// A list of any length that sorts, filters and takes keys. Only the rows in sight are elements.
//
// A column is { title, cell(row), width, grow, keepsWidth, key(row) to sort by, isNumber, from }, where
// `from` is the least width of the list at which it shows. A row has an `id`, and a `text` to filter by.

const ROW_HEIGHT = 24, HEAD_HEIGHT = 28;

class Table {
  constructor({ name, columns, choose, open }) {
    Object.assign(this, { name, columns, choose, all: [], rows: [], filter: "", chosen: null, top: 0 });
    this.sorting = null;
    this.body = html("div", { class: "rows", role: "rowgroup" });
    this.heads = columns.map(column => this.cell(column, "columnheader", column.key
      ? html("button", { title: column.help ?? `Sort by ${column.title}`, onclick: () => this.sortBy(column) }, column.title)
      : html("span", { class: "title" }, column.title)));
    this.none = message("Nothing matches.");
    const move = by => () => this.chooseAt(this.rows.indexOf(this.chosen) + by());
    const page = () => Math.floor(this.element.clientHeight / ROW_HEIGHT) - 2;
    const keys = {
      ArrowDown: move(() => 1), ArrowUp: move(() => -1), PageDown: move(page), PageUp: move(() => -page()),
      Home: () => this.chooseAt(0), End: () => this.chooseAt(Infinity), Enter: () => this.chosen && open(this.chosen),
    };
    this.open = open;
    this.element = html("div", {
      class: "table", role: "grid", tabindex: 0, "aria-label": name,
      onscroll: () => { this.top = this.element.scrollTop; this.draw(); },
      onkeydown: event => event.target === this.element && onKey(event, keys),
    }, html("div", { class: "head", role: "row", "aria-rowindex": 1 }, this.heads), this.body, this.none);
    this.drawn = new Map();
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  cell(column, role, content) {
    const kind = classes("cell", column.isNumber && "number", column.from && `from-${column.from}`);
    return html("div", { role, class: kind, style: `flex: ${column.grow ?? 0} ${column.grow && !column.keepsWidth ? 1 : 0} ${column.width ?? 0}px` }, content);
  }

  setRows(rows) {
    this.all = rows;
    this.arrange();
  }

  // Choosing the first match is left to the caller, since a filter also comes back with a view.
  setFilter(filter) {
    if (filter === this.filter) return;
    this.filter = filter;
    this.arrange();
  }

  sortBy(column) {
    const first = column.isNumber && column.title !== "#" ? -1 : 1;
    this.sorting = { column, sign: this.sorting?.column === column ? -this.sorting.sign : first };
    this.arrange();
    this.chooseAt(0);
  }

  arrange() {
    const matches = matcher(this.filter), { column, sign } = this.sorting ?? {};
    this.rows = this.all.filter(row => matches(row.text));
    const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a ?? -1) - (b ?? -1));
    if (column) this.rows.sort((a, b) => sign * compare(column.key(a), column.key(b)));
    this.columns.forEach((own, at) => {
      const head = this.heads[at];
      head.firstChild.textContent = own.title + (own === column ? (sign > 0 ? " ▴" : " ▾") : "");
      if (own === column) head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      else head.removeAttribute("aria-sort");
    });
    this.element.setAttribute("aria-rowcount", this.rows.length + 1);
    this.none.hidden = this.rows.length > 0;
    this.body.style.height = `${this.rows.length * ROW_HEIGHT}px`;
    this.body.replaceChildren();
    this.drawn.clear();
    this.element.scrollTop = this.top = 0;
    this.draw();
  }

  chooseAt(position) {
    if (this.rows.length) this.choose(this.rows[clamp(position, 0, this.rows.length - 1)]);
  }

  // Marks a row. The list moves only if that row is out of sight, so it never jumps under the mouse.
  show(row) {
    const at = this.rows.indexOf(this.chosen = row), top = at * ROW_HEIGHT;
    const room = this.element.clientHeight - HEAD_HEIGHT;
    if (at >= 0 && !this.isClick) {
      const isFar = top < this.top - 2 * ROW_HEIGHT || top > this.top + room + ROW_HEIGHT;
      this.top = isFar ? top - room / 2 : clamp(this.top, top + ROW_HEIGHT - room, top);
    }
    this.element.scrollTop = this.top;
    this.top = this.element.scrollTop;
    this.draw();
  }

  draw() {
    const first = Math.max(0, Math.floor(this.top / ROW_HEIGHT) - 8);
    const end = Math.min(this.rows.length, first + Math.ceil(this.element.clientHeight / ROW_HEIGHT) + 16);
    for (const [at, element] of this.drawn) {
      if (at < first || at >= end) {
        element.remove();
        this.drawn.delete(at);
      }
    }
    this.element.removeAttribute("aria-activedescendant");
    for (let at = end - 1; at >= first; at--) {
      if (!this.drawn.has(at)) this.drawn.set(at, this.body.insertBefore(this.row(at), this.drawn.get(at + 1) ?? null));
      const element = this.drawn.get(at), isChosen = this.rows[at] === this.chosen;
      element.setAttribute("aria-selected", isChosen);
      if (isChosen) this.element.setAttribute("aria-activedescendant", element.id);
    }
  }

  row(at) {
    const row = this.rows[at];
    const onclick = () => {
      this.isClick = true;
      this.choose(row);
      this.isClick = false;
    };
    return html("div", {
      role: "row", id: `${this.name}-${row.id}`, class: classes("row", row.kind === "sent" && "sent"),
      style: `top: ${at * ROW_HEIGHT}px`, "aria-rowindex": at + 2, onclick, ondblclick: () => this.open(row),
    }, this.columns.map(column => this.cell(column, "gridcell", column.cell(row))));
  }
}
