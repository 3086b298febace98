// Each row as a box under its parent, as wide as its time.

class Icicle {
  static ROW = 28;
  static MOST_ROWS = 14;

  constructor(pick) {
    this.canvas = byId("icicle");
    this.pick = pick;
    this.canvas.onpointermove = (event) => this.hover(event);
    this.canvas.onpointerleave = tip.hide;
    this.canvas.onclick = (event) => {
      const row = this.boxAt(event)?.row;
      if (row === undefined) return;
      tip.hide();
      pick(row === this.top ? this.tree.parent[row] : row);
    };
  }

  show(tree, top) {
    Object.assign(this, { tree, top });
    const crumb = (row) => element("button", { onclick: () => this.pick(row) }, cut(tree.text(row), 60));
    byId("crumbs").replaceChildren(...[ROOT, ...tree.lineage(top)].map(crumb));
    this.draw();
  }

  // Siblings too narrow to see become one box, so the work is bounded by the width and not by the tree.
  place(row, x, width, depth) {
    const { tree } = this;
    if (row !== ROOT) this.boxes.push({ row, x, width, depth });
    const children = tree.children(row);
    if (depth + 1 >= Icicle.MOST_ROWS || !children.length) return;
    let left = tree.sizeOf(children);
    const scale = width / (Math.max(row === ROOT ? 0 : tree.size[row], left) || 1);
    for (const [index, child] of children.entries()) {
      if (tree.size[child] * scale < 3) {
        if (left * scale >= 1) this.boxes.push({ x, width: left * scale, depth: depth + 1, more: children.length - index, size: left });
        return;
      }
      this.place(child, x, tree.size[child] * scale, depth + 1);
      x += tree.size[child] * scale;
      left -= tree.size[child];
    }
  }

  draw() {
    const { tree } = this;
    this.boxes = [];
    this.place(this.top, 0, this.canvas.clientWidth, this.top === ROOT ? -1 : 0);
    const rows = this.boxes.reduce((most, box) => Math.max(most, box.depth + 1), 0);
    const pen = blankCanvas(this.canvas, rows * Icicle.ROW);
    for (const { row, x, width, depth, more, size } of this.boxes) {
      const y = depth * Icicle.ROW;
      pen.fillStyle = more ? theme.faint : tree.colour(row);
      pen.beginPath();
      pen.roundRect(x, y, Math.max(width - 1.5, 1), Icicle.ROW - 2, 3);
      pen.fill();
      const middle = y + Icicle.ROW / 2 - 0.5;
      const used = write(pen, more ? `${decimal(more, 0)} smaller` : tree.text(row), x + 4, middle, width - 7);
      const amount = time(size ?? tree.size[row]);
      const change = tree.columns[0]?.kind === "change" ? (tree.tint[row] ? cell(tree.columns[0], row) : "") : amount;
      if (used && used + pen.measureText(change).width + 20 < width) {
        pen.globalAlpha = 0.68;
        pen.fillText(change, x + used + 12, middle);
        pen.globalAlpha = 1;
      }
    }
  }

  boxAt({ offsetX, offsetY }) {
    const depth = Math.floor(offsetY / Icicle.ROW);
    return this.boxes.find((box) => box.depth === depth && box.x <= offsetX && offsetX < box.x + box.width);
  }

  hover(event) {
    const { tree } = this;
    const box = this.boxAt(event);
    if (!box) return tip.hide();
    if (box.more) return tip.show(event, `${decimal(box.more, 0)} smaller`, "The table lists them.", [["together", time(box.size)]]);
    const whole = tree.wholeText(box.row);
    const facts = tree.columns.map((column) => [column.title, cell(column, box.row)]);
    tip.show(event, tree.label(box.row), whole === tree.text(box.row) ? "" : whole, facts);
  }
}
