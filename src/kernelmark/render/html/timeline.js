// One replay or step: for each lane its scopes, then its kernels, with a line under those on the critical path.

class Timeline {
  static AXIS = 22;
  static SCOPE = 17;
  static KERNEL = 32;
  static MOST_LEVELS = 6;
  static SHORTEST_NS = 200;
  static FOLLOWED = 8;

  constructor() {
    const canvas = (this.canvas = byId("timeline"));
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.drag = [event.offsetX, event.offsetX];
    };
    canvas.onpointermove = (event) => {
      if (!this.drag) return this.hover(event);
      this.drag[1] = event.offsetX;
      tip.hide();
      this.redraw();
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      const [a, b] = this.drag ?? [0, 0];
      this.drag = null;
      if (event.type === "pointerup" && Math.abs(a - b) > 4) this.look(this.timeAt(Math.min(a, b)), this.timeAt(Math.max(a, b)));
      else this.redraw();
    };
    canvas.onpointerleave = tip.hide;
    canvas.ondblclick = byId("zoom-all").onclick = () => this.look(0, this.replay.elapsed);
    byId("zoom-in").onclick = () => this.zoom(0.5);
    byId("zoom-out").onclick = () => this.zoom(2);
    byId("path-back").onclick = () => this.follow(-1);
    byId("path-on").onclick = () => this.follow(1);
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.onkeydown = (event) => {
      const moves = { ArrowLeft: () => this.pan(-80), ArrowRight: () => this.pan(80), ArrowUp: () => this.zoom(0.7), ArrowDown: () => this.zoom(1.4) };
      if (!moves[event.key]) return;
      event.preventDefault();
      moves[event.key]();
    };
  }

  show(replay) {
    this.replay = replay;
    byId("replay-card").hidden = !replay;
    if (!replay) return;
    byId("replay-title").textContent = replay.title;
    byId("replay-elapsed").textContent = time(replay.elapsed);
    byId("replay-note").textContent = replay.note;
    this.marked = replay.critical.includes(1);
    byId("critical-key").hidden = byId("path-back").hidden = byId("path-on").hidden = !this.marked;
    this.path = [...replay.critical.keys()].filter((event) => replay.critical[event]);
    this.stretch = null;
    this.paths = new Map([...new Set(replay.label)].map((label) => [label, label ? strings[label].split("/") : []]));
    this.hues = Uint8Array.from(replay.label, (label, event) => theme.hue(this.paths.get(label).at(-1) ?? strings[replay.name[event]]));
    this.arrange();
  }

  // Shows the next or the previous few kernels of the critical path, and scrolls to the lane of the first.
  follow(direction) {
    const { start, duration } = this.replay;
    const last = Math.ceil(this.path.length / Timeline.FOLLOWED) - 1;
    this.stretch = Math.min(Math.max((this.stretch ?? (direction > 0 ? -1 : last + 1)) + direction, 0), last);
    const events = this.path.slice(this.stretch * Timeline.FOLLOWED, (this.stretch + 1) * Timeline.FOLLOWED);
    this.look(start[events[0]], Math.max(...events.map((event) => start[event] + duration[event])));
    this.canvas.parentElement.scrollTop = this.rows.find((row) => row.events?.includes(events[0])).y - 80;
  }

  // Fades the kernels that are none of some entries of the view's work, and goes to the others if they are close together.
  single(entries) {
    if (!this.replay) return;
    const { replay } = this;
    const picked = new Set(entries);
    this.lit = entries ? replay.work.map((entry) => picked.has(entry)) : null;
    [this.from, this.to] = [0, Math.max(replay.elapsed, 1)];
    const [first, last] = [this.lit?.indexOf(true) ?? -1, this.lit?.lastIndexOf(true)];
    const length = replay.start[last] + replay.duration[last] - replay.start[first];
    if (first >= 0 && length < replay.elapsed / 4) this.look(replay.start[first] - length / 4, replay.start[first] + 1.25 * length);
    else this.draw();
  }

  arrange() {
    const { replay } = this;
    const lanes = new Map();
    replay.lane.forEach((lane, event) => {
      if (!lanes.has(lane)) lanes.set(lane, []);
      lanes.get(lane).push(event);
    });
    const paths = [...this.paths.values()].filter((path) => path.length);
    let shared = 0;
    while (paths.length && paths.every((path) => path.length > shared + 1 && path[shared] === paths[0][shared])) shared++;
    const depths = lanes.size > 8 ? 1 : lanes.size > 3 ? 2 : 4;
    this.rows = [];
    this.lanes = [];
    let y = Timeline.AXIS;
    const key = ([lane, [first]]) => (strings[lane] === "graph" ? "" : `${first < replay.work.length ? "gpu" : "host"} ${strings[lane]}`);
    for (const [lane, events] of [...lanes].sort((a, b) => key(a).localeCompare(key(b), "en", { numeric: true }))) {
      this.lanes.push({ title: strings[lane], y });
      y += 5;
      for (let depth = shared; depth < shared + depths; depth++) {
        const spans = this.spans(events, depth);
        if (spans.length) this.rows.push({ spans, y, height: Timeline.SCOPE });
        if (spans.length) y += Timeline.SCOPE;
      }
      for (const level of this.levels(events)) {
        this.rows.push({ events: level, y, height: Timeline.KERNEL });
        y += Timeline.KERNEL;
      }
      y += 3;
    }
    for (const counter of replay.counters) {
      this.lanes.push({ title: counter.title, y });
      this.rows.push({ counter, y: y + 3, height: Timeline.KERNEL });
      y += Timeline.KERNEL + 3;
    }
    this.height = y;
  }

  spans(events, depth) {
    const { start, duration, label } = this.replay;
    const spans = [];
    let open = null;
    for (const event of events) {
      const path = this.paths.get(label[event]);
      const whole = path.length > depth ? path.slice(0, depth + 1).join("/") : null;
      if (open && open.whole !== whole) open.end = Math.min(open.end, start[event]);
      if (open?.whole !== whole) open = whole === null ? null : { whole, name: path[depth], start: start[event], end: 0, events: [] };
      if (!open) continue;
      if (!open.events.length) spans.push(open);
      open.events.push(event);
      open.end = Math.max(open.end, start[event] + duration[event]);
    }
    return spans;
  }

  // A kernel that overlaps only the tail of the one before stays on its level.
  levels(events) {
    const { start, duration } = this.replay;
    const levels = [];
    const freeFrom = [];
    for (const event of events) {
      let level = freeFrom.findIndex((from) => from <= start[event]);
      if (level < 0) level = Math.min(freeFrom.length, Timeline.MOST_LEVELS - 1);
      freeFrom[level] = start[event] + duration[event] - Math.min(duration[event] / 4, 2000);
      (levels[level] ??= []).push(event);
    }
    return levels;
  }

  get gutter() { return this.lanes.length > 1 ? Math.min(104, this.canvas.clientWidth / 4.5) : 0; }
  get scale() { return (this.canvas.clientWidth - this.gutter) / (this.to - this.from); }
  timeAt(x) { return this.from + (x - this.gutter) / this.scale; }

  look(from, to) {
    const whole = Math.max(this.replay.elapsed, 1);
    const length = Math.min(Math.max(to - from, Timeline.SHORTEST_NS), whole);
    this.from = Math.min(Math.max(from, 0), whole - length);
    this.to = this.from + length;
    this.redraw();
  }

  zoom(factor, around = (this.from + this.to) / 2) { this.look(around - (around - this.from) * factor, around + (this.to - around) * factor); }
  pan(pixels) { this.look(this.from + pixels / this.scale, this.to + pixels / this.scale); }

  wheel(event) {
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(Math.max(-40, Math.min(event.deltaY, 40)) / 100), this.timeAt(event.offsetX));
    else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX || event.deltaY);
    else return;
    event.preventDefault();
    tip.hide();
  }

  redraw() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.draw());
  }

  draw() {
    if (!this.replay) return;
    const pen = blankCanvas(this.canvas, this.height);
    const { gutter, scale, from } = this;
    const width = this.canvas.clientWidth;
    // Cut to the view, so that an interval outside it gets a negative width.
    const edges = {
      left: (start) => Math.max(gutter + (start - from) * scale, gutter),
      right: (end) => Math.min(gutter + (end - from) * scale, width),
    };
    this.drawAxis(pen);
    for (const { title, y } of this.lanes) {
      pen.fillStyle = theme.line;
      pen.fillRect(0, y, width, 1);
      write(pen, title, 0, y + 15, gutter - 6, theme.soft);
    }
    for (const row of this.rows) {
      if (row.spans) this.drawSpans(pen, row, edges);
      else if (row.counter) this.drawCounter(pen, row, edges);
      else this.drawKernels(pen, row, edges);
    }
    if (this.drag) {
      pen.globalAlpha = 0.18;
      pen.fillStyle = theme.accent;
      pen.fillRect(this.drag[0], 0, this.drag[1] - this.drag[0], this.height);
    }
  }

  drawAxis(pen) {
    const { gutter, scale, from, to } = this;
    const power = 10 ** Math.floor(Math.log10(Math.max(90 / scale, 1)));
    const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each * scale >= 90) ?? 10 * power;
    const [unit, ns] = to >= 1e10 ? ["s", 1e9] : to >= 2e6 ? ["ms", 1e6] : ["µs", 1e3];
    const digits = Math.max(0, -Math.floor(Math.log10(step / ns) + 1e-9));
    for (let tick = Math.ceil(from / step) * step; tick <= to; tick += step) {
      const x = Math.round(gutter + (tick - from) * scale);
      pen.fillStyle = theme.faint;
      pen.fillRect(x, 4, 1, this.height);
      const caption = tick ? `${decimal(tick / ns, digits)} ${unit}` : "0";
      if (x + 4 + pen.measureText(caption).width < this.canvas.clientWidth) write(pen, caption, x + 4, 11, 120, theme.soft);
    }
  }

  drawSpans(pen, { spans, y }, { left, right }) {
    let filled = 0;
    for (const span of spans) {
      const x = left(span.start);
      const width = right(span.end) - x;
      if (width < 0 || x + width < filled) continue;
      filled = x + width + (width < 1 ? 1 : 0);
      pen.globalAlpha = this.lit && !span.events.some((event) => this.lit[event]) ? 0.35 : 1;
      pen.fillStyle = theme.neutral;
      pen.fillRect(x, y, Math.max(width - 1, 0.6), Timeline.SCOPE - 2);
      write(pen, span.name, x + 3, y + Timeline.SCOPE / 2 - 0.5, width - 6);
    }
    pen.globalAlpha = 1;
  }

  drawCounter(pen, { counter: { values, top }, y, height }, { left, right }) {
    const length = this.replay.elapsed / values.length;
    pen.beginPath();
    values.forEach((value, index) => {
      const [x, filled] = [left(index * length), height * Math.min(value / top, 1)];
      const width = right((index + 1) * length) - x;
      if (width > 0) pen.rect(x, y + height - filled, width, filled);
    });
    Object.assign(pen, { fillStyle: theme.accent, globalAlpha: 0.6 });
    pen.fill();
    pen.globalAlpha = 1;
  }

  drawKernels(pen, { events, y }, { left, right }) {
    const { start, duration, critical, name } = this.replay;
    const height = Timeline.KERNEL - 7;
    // Many kernels can share a pixel. It is painted once, unless a later one has more to say.
    let [pixel, rank] = [-1, 0];
    for (const event of events) {
      const x = left(start[event]);
      const width = right(start[event] + duration[event]) - x;
      const lit = !this.lit || Boolean(this.lit[event]);
      if (width < 0 || (Math.floor(x + width) === pixel && 2 * lit + critical[event] <= rank)) continue;
      [pixel, rank] = [Math.floor(x + width), 2 * lit + critical[event]];
      pen.globalAlpha = !lit ? 0.2 : critical[event] || !this.marked ? 1 : 0.55;
      pen.fillStyle = theme.fills[this.hues[event]];
      pen.fillRect(x, y, Math.max(width - (width > 3 ? 1 : 0), 1), height);
      write(pen, strings[name[event]], x + 3, y + height / 2 + 0.5, width - 6);
      pen.fillStyle = theme.critical;
      if (critical[event]) pen.fillRect(x, y + height + 1, Math.max(width, 1), 3);
    }
    pen.globalAlpha = 1;
  }

  hover(event) {
    const { start, duration, critical, name, whole_name, label } = this.replay;
    const row = event.offsetX >= this.gutter && this.rows.find(({ y, height }) => y <= event.offsetY && event.offsetY < y + height);
    if (!row) return tip.hide();
    const [at, slack] = [this.timeAt(event.offsetX), 2 / this.scale];
    if (row.counter) {
      const { title, unit, values } = row.counter;
      const value = values[Math.min(Math.floor((at / this.replay.elapsed) * values.length), values.length - 1)];
      return tip.show(event, title, "", [[unit, decimal(value, 1)]]);
    }
    if (row.spans) {
      const span = row.spans.find((each) => each.start <= at && at <= each.end);
      return span ? tip.show(event, span.whole, "", [["elapsed", time(span.end - span.start)], ["kernels", decimal(span.events.length, 0)]]) : tip.hide();
    }
    const near = (margin) => row.events.findLast((each) => start[each] - margin <= at && at <= start[each] + duration[each] + margin);
    const found = near(0) ?? near(slack);
    if (found === undefined) return tip.hide();
    const onPath = this.marked ? (critical[found] ? "on it" : "off it") : "";
    const facts = [["start", time(start[found])], ["duration", time(duration[found])], ["critical path", onPath]];
    const detail = found < this.replay.work.length ? strings[whole_name[found]] : "";
    tip.show(event, strings[label[found]] || strings[name[found]], detail, facts);
  }
}
