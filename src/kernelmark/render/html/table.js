// The rows as a tree that opens and closes; a search makes it a flat list. Only a page of rows is in the document.

class Table {
  static PAGE = 100;
  static OPEN_AT_FIRST = 24;

  constructor(pick, searched) {
    Object.assign(this, { pick, searched });
    byId("search").oninput = () => this.fill(Table.PAGE);
    byId("more").onclick = () => this.fill(this.limit + 4 * Table.PAGE);
  }

  show(tree) {
    Object.assign(this, { tree, order: { column: tree.columns[0], sign: -1 }, open: new Set(), picked: ROOT });
    this.openHeaviest();
  }

  // Opens the rows that matter most, for as long as the table stays short.
  openHeaviest() {
    const { tree } = this;
    const weight = (row) => Math.abs(tree.columns[0]?.values[row] ?? 0);
    const waiting = [...tree.children(ROOT)];
    let shown = waiting.length;
    while (waiting.length && shown < Table.OPEN_AT_FIRST) {
      const row = waiting.sort((a, b) => weight(a) - weight(b)).pop();
      const children = tree.children(row);
      if (shown > 3 && shown + children.length > 2 * Table.OPEN_AT_FIRST) continue;
      this.open.add(row);
      shown += children.length;
      if (shown < Table.OPEN_AT_FIRST) waiting.push(...children);
    }
  }

  single(row) {
    this.picked = row;
    for (const each of this.tree.lineage(row)) this.open.add(each);
    this.fill(row === ROOT ? Table.PAGE : this.limit);
  }

  sorted(rows) {
    const { tree, order: { column, sign } } = this;
    if (!column || column.kind === "words") {
      const text = column ? (row) => cell(column, row) : (row) => (this.flat ? tree.searched[row] : tree.text(row));
      const { compare } = new Intl.Collator("en", { numeric: true });
      return [...rows].sort((a, b) => sign * compare(text(a), text(b)));
    }
    const size = column.kind === "change" ? Math.abs : Number;
    const { values } = column;
    return [...rows].sort((a, b) => (values[a] === null) - (values[b] === null) || sign * (size(values[a]) - size(values[b])));
  }

  get words() { return byId("search").value.toLowerCase().split(/\s+/).filter(Boolean); }

  // Each as [row, depth], in display order.
  visible() {
    this.flat = this.words.length > 0;
    if (this.flat) return this.sorted(this.tree.matches(this.words)).map((row) => [row, 0]);
    const below = (row, depth) => this.sorted(this.tree.children(row)).map((child) => [child, depth]).reverse();
    const lines = [];
    for (const waiting = below(ROOT, 0); waiting.length; ) {
      const [row, depth] = waiting.pop();
      lines.push([row, depth]);
      if (this.open.has(row)) for (const line of below(row, depth + 1)) waiting.push(line);
    }
    return lines;
  }

  fill(limit) {
    const { tree } = this;
    const lines = this.visible();
    const focused = document.activeElement?.dataset.key;
    const table = byId("table");
    this.limit = limit;
    table.classList.toggle("flat", this.flat);
    this.searched(this.words);
    table.tHead.replaceChildren(element("tr", {}, this.heading(null), ...tree.columns.map((column) => this.heading(column))));
    table.tBodies[0].replaceChildren(...lines.slice(0, limit).map(([row, depth]) => this.line(row, depth)));
    byId("more").hidden = lines.length <= limit;
    const total = `${decimal(tree.parent.length, 0)} ${tree.parent.length === 1 ? "row" : "rows"}`;
    byId("row-count").textContent = this.flat ? `${decimal(lines.length, 0)} of ${total}` : total;
    if (focused) table.querySelector(`[data-key="${focused}"]`)?.focus();
  }

  heading(column) {
    const words = !column || column.kind === "words";
    const button = element("button", { title: column?.hint ?? "" }, column?.title ?? this.tree.title);
    if (isTime(column)) button.append(" ", element("small", {}, this.tree.unit));
    const current = this.order.column === column;
    button.dataset.key = `column${this.tree.columns.indexOf(column)}`;
    button.onclick = () => {
      this.order = { column, sign: current ? -this.order.sign : words ? 1 : -1 };
      this.fill(Table.PAGE);
    };
    const heading = element("th", { className: column ? column.kind : "name", scope: "col" }, button);
    if (current) heading.setAttribute("aria-sort", this.order.sign < 0 ? "descending" : "ascending");
    return heading;
  }

  line(row, depth) {
    const { tree } = this;
    const swatch = element("i", { className: "swatch" });
    swatch.style.background = tree.colour(row);
    const above = this.flat && tree.parent[row] !== ROOT ? `${tree.label(tree.parent[row])}/` : "";
    const text = element("span", { className: "pick", role: "button", tabIndex: 0, onclick: () => this.pick(row) }, element("span", { className: "above" }, above), cut(tree.text(row), 500));
    text.dataset.key = `pick${row}`;
    text.onkeydown = (event) => event.key === "Enter" && this.pick(row);
    const name = element("td", { className: "name", title: cut(above + tree.wholeText(row), 1000) }, this.twisty(row), swatch, text);
    name.style.setProperty("--depth", Math.min(depth, 12));
    const cells = tree.columns.map((column) => {
      const made = element("td", { className: column.kind }, tree.tableCell(column, row));
      if (column.kind === "share") made.style.setProperty("--share", `${100 * column.values[row]}%`);
      if (["change", "growth"].includes(column.kind) && tree.tint[row]) made.classList.add(tree.tint[row] > 0 ? "worse" : "better");
      return made;
    });
    return element("tr", { className: row === this.picked ? "picked" : tree.faded(row) && this.picked === ROOT ? "faded" : "" }, name, ...cells);
  }

  twisty(row) {
    if (this.flat || this.tree.kids.size === 1) return "";
    if (!this.tree.children(row).length) return element("span", { className: "twisty" });
    const button = element("button", { className: "twisty", ariaExpanded: this.open.has(row), ariaLabel: "Inner scopes" });
    button.dataset.key = `row${row}`;
    button.onclick = () => {
      if (!this.open.delete(row)) this.open.add(row);
      this.fill(this.limit);
    };
    return button;
  }
}
