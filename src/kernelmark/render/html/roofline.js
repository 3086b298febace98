// Each innermost row by its FLOPs per byte and its FLOP/s, under the most that the GPU can do.

class Roofline {
  static HEIGHT = 340;
  static LEFT = 52;
  static BOTTOM = 40;
  static MOST_POINTS = 400;

  constructor(pick) {
    this.canvas = byId("roofline");
    this.canvas.onpointermove = (event) => this.hover(event);
    this.canvas.onpointerleave = tip.hide;
    this.canvas.onclick = (event) => {
      const point = this.pointAt(event);
      if (point) pick(point.row);
    };
  }

  show(tree) {
    const [flops, bytes] = ["flops_per_s", "bytes_per_s"].map((key) => tree.columns.find((column) => column.key === key)?.values ?? []);
    const known = (row) => flops[row] > 0 && bytes[row] > 0;
    const rows = [...tree.parent.keys()].filter((row) => known(row) && !tree.children(row).some(known));
    rows.sort((a, b) => tree.size[b] - tree.size[a]);
    this.tree = tree;
    this.points = rows.slice(0, Roofline.MOST_POINTS).map((row) => ({ row, intensity: (1000 * flops[row]) / bytes[row], rate: flops[row] }));
    byId("roofline-card").hidden = !rows.length;
    byId("no-roof").hidden = Boolean(data.roof);
  }

  // Both axes are logarithmic, and take in the points and the bends of the roof.
  axes() {
    const { roof } = data;
    const peaks = Object.values(roof?.compute ?? {});
    const span = (values, from, to) => {
      const low = Math.log10(Math.min(...values) / 2);
      const high = Math.max(Math.log10(Math.max(...values) * 2), low + 1);
      const powers = Array.from({ length: Math.ceil(high) - Math.floor(low) }, (_, index) => Math.floor(low) + index);
      const round = powers.flatMap((power) => (high - low < 3 ? [1, 2, 5] : [1]).map((factor) => [factor * 10 ** power, Math.max(-power, 0)]));
      const ticks = round.filter(([value]) => low <= Math.log10(value) && Math.log10(value) <= high);
      return { low, high, ticks, at: (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from) };
    };
    return [
      span([...this.points.map((point) => point.intensity), ...peaks.map((peak) => peak / roof.memory)], Roofline.LEFT, this.canvas.clientWidth - 16),
      span([...this.points.map((point) => point.rate), ...peaks], Roofline.HEIGHT - Roofline.BOTTOM, 24),
    ];
  }

  draw() {
    if (!this.points?.length) return;
    const pen = blankCanvas(this.canvas, Roofline.HEIGHT);
    const [x, y] = this.axes();
    const [left, right, top, bottom] = [x.at(10 ** x.low), x.at(10 ** x.high), y.at(10 ** y.high), y.at(10 ** y.low)];
    const caption = (text, at, height, align, colour = theme.soft) => {
      Object.assign(pen, { textAlign: align, fillStyle: colour });
      pen.fillText(text, at, height);
      pen.textAlign = "left";
    };
    for (const [value, digits] of x.ticks) {
      pen.fillStyle = theme.line;
      pen.fillRect(Math.round(x.at(value)), top, 1, bottom - top);
      caption(decimal(value, digits), x.at(value), bottom + 12, "center");
    }
    for (const [value, digits] of y.ticks) {
      pen.fillStyle = theme.line;
      pen.fillRect(left, Math.round(y.at(value)), right - left, 1);
      caption(decimal(value, digits), left - 6, y.at(value), "right");
    }
    caption("FLOPs per byte", (left + right) / 2, bottom + 30, "center");
    caption("TFLOP/s", 0, 8, "left");
    const { memory, compute = {} } = data.roof ?? {};
    Object.assign(pen, { strokeStyle: theme.soft, lineWidth: 1.5 });
    for (const [name, peak] of Object.entries(compute)) {
      const from = Math.max(10 ** x.low, 10 ** y.low / memory);
      pen.beginPath();
      pen.moveTo(x.at(from), y.at(from * memory));
      pen.lineTo(x.at(peak / memory), y.at(peak));
      pen.lineTo(right, y.at(peak));
      pen.stroke();
      caption(`${name}: ${SPELLINGS.rate(peak)}`, right - 4, y.at(peak) - 8, "right");
    }
    if (memory) caption(`memory: ${decimal(1000 * memory, 0)} GB/s`, left + 8, top + 14, "left");
    this.drawPoints(pen, x, y);
  }

  // A point's area is its time. The largest are named, where there is room.
  drawPoints(pen, x, y) {
    const { tree } = this;
    const named = [];
    for (const point of this.points) {
      const radius = 3 + 11 * Math.sqrt(tree.size[point.row] / (tree.size[this.points[0].row] || 1));
      Object.assign(point, { x: x.at(point.intensity), y: y.at(point.rate), radius });
      Object.assign(pen, { globalAlpha: tree.faded(point.row) ? 0.2 : 0.9, fillStyle: tree.colour(point.row), strokeStyle: theme.soft, lineWidth: 0.75 });
      pen.beginPath();
      pen.arc(point.x, point.y, radius, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    }
    pen.globalAlpha = 1;
    for (const point of this.points.filter(({ row }) => !tree.faded(row))) {
      if (named.length >= 12 || named.some((other) => Math.abs(other.y - point.y) < 16 && Math.abs(other.x - point.x) < 130)) continue;
      named.push(point);
      const at = point.x + point.radius + 4;
      write(pen, tree.text(point.row), at, point.y + 4, Math.min(120, this.canvas.clientWidth - at));
    }
  }

  pointAt({ offsetX, offsetY }) {
    return this.points.findLast((point) => Math.hypot(point.x - offsetX, point.y - offsetY) <= point.radius + 1);
  }

  hover(event) {
    const point = this.pointAt(event);
    if (!point) return tip.hide();
    const facts = this.tree.columns.map((column) => [column.title, cell(column, point.row)]);
    tip.show(event, this.tree.label(point.row), "", [...facts, ["FLOPs per byte", SPELLINGS.rate(point.intensity)]]);
  }
}
