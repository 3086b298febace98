// Each row as a box under its parent, as wide as its time.

class Icicle {
  static ROW = 28;
  static MOST_ROWS = 14;
  static MOST_SMALLER = 40;

  constructor(pick) {
    this.canvas = byId("icicle");
    this.pick = pick;
    this.canvas.onpointermove = (event) => this.hover(event);
    this.canvas.onpointerleave = tip.hide;
    this.canvas.onclick = (event) => this.open(this.boxAt(event));
    this.canvas.onkeydown = (event) => this.press(event);
    this.canvas.onfocus = this.canvas.onblur = () => this.draw();
  }

  // To zoom in on the top row's smaller children, `skipped` gives the number of larger ones.
  show(tree, top, skipped = null) {
    Object.assign(this, { tree, top, skipped, chosen: 0 });
    const crumbs = [ROOT, ...tree.lineage(top)].map((row) => element("button", { onclick: () => this.zoom(row) }, cut(tree.text(row), 60)));
    if (skipped !== null) crumbs.push(element("button", {}, `${decimal(tree.children(top).length - skipped, 0)} smaller`));
    byId("crumbs").replaceChildren(...crumbs);
    this.draw();
  }

  // The button that had the focus may be gone afterwards, so the chart takes it.
  zoom(row) {
    this.pick(row);
    this.canvas.focus({ preventScroll: true });
  }

  zoomOut() { this.zoom(this.skipped !== null || this.top === ROOT ? this.top : this.tree.parent[this.top]); }

  open(box) {
    if (!box) return;
    tip.hide();
    if (box.more) {
      this.zoom(box.parent);
      this.show(this.tree, box.parent, this.tree.children(box.parent).length - box.more);
    } else if (box.row === this.top) this.zoomOut();
    else this.zoom(box.row);
  }

  press(event) {
    const here = this.boxes[this.chosen];
    if (!here) return;
    const level = (step) => this.boxes.filter((box) => box.depth === here.depth + step);
    const choose = (box) => {
      if (box) this.chosen = this.boxes.indexOf(box);
      this.draw();
    };
    const moves = {
      ArrowLeft: () => choose(level(0).findLast((box) => box.x < here.x)),
      ArrowRight: () => choose(level(0).find((box) => box.x > here.x)),
      ArrowUp: () => choose(level(-1).findLast((box) => box.x <= here.x)),
      ArrowDown: () => choose(level(1).find((box) => here.x <= box.x && box.x < here.x + here.width)),
      Enter: () => this.open(here),
      Escape: () => this.zoomOut(),
    };
    if (!moves[event.key]) return;
    event.preventDefault();
    moves[event.key]();
  }

  // Siblings too narrow to see become one box, so the work is bounded by the width and not by the tree.
  place(row, x, width, depth) {
    const { tree } = this;
    if (row !== ROOT) this.boxes.push({ row, x, width, depth });
    const zoomed = row === this.top && this.skipped !== null;
    const children = tree.children(row).slice(zoomed ? this.skipped : 0);
    if (depth + 1 >= Icicle.MOST_ROWS || !children.length) return;
    let left = tree.sizeOf(children);
    const most = zoomed ? Icicle.MOST_SMALLER : Infinity;
    // However many the smaller ones are, the first get room, and the box for the rest gives way.
    const whole = zoomed ? Math.min(left, 1.15 * tree.sizeOf(children.slice(0, most))) : Math.max(row === ROOT ? 0 : tree.size[row], left);
    const [scale, end] = [width / (whole || 1), x + width];
    for (const [index, child] of children.entries()) {
      if (tree.size[child] * scale < 3 || index === most) {
        const more = children.length - index;
        if (left * scale >= 1) this.boxes.push({ x, width: Math.min(left * scale, end - x), depth: depth + 1, parent: row, more, size: left });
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
      pen.fillStyle = more || tree.faded(row) ? theme.faint : tree.colour(row);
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
    const chosen = this.canvas.matches(":focus-visible") && this.boxes[this.chosen];
    if (!chosen) return;
    Object.assign(pen, { strokeStyle: theme.ink, lineWidth: 2 });
    pen.strokeRect(chosen.x + 1, chosen.depth * Icicle.ROW + 1, Math.max(chosen.width - 3.5, 1), Icicle.ROW - 4);
  }

  boxAt({ offsetX, offsetY }) {
    const depth = Math.floor(offsetY / Icicle.ROW);
    return this.boxes.find((box) => box.depth === depth && box.x <= offsetX && offsetX < box.x + box.width);
  }

  hover(event) {
    const { tree } = this;
    const box = this.boxAt(event);
    if (!box) return tip.hide();
    if (box.more) return tip.show(event, `${decimal(box.more, 0)} smaller`, "Click to zoom in on them.", [["together", time(box.size)]]);
    const whole = tree.wholeText(box.row);
    const facts = tree.columns.map((column) => [column.title, cell(column, box.row)]);
    tip.show(event, tree.label(box.row), whole === tree.text(box.row) ? "" : whole, facts);
  }
}
