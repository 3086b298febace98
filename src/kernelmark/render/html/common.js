// What the charts share: the data, numbers as text, colours, canvases and the tooltip.
// Names are only ever set as text nodes or drawn on a canvas, so none can become markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const strings = data.strings;
const ROOT = -1;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const formats = new Map();
function decimal(value, digits) {
  if (!formats.has(digits)) {
    formats.set(digits, new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }));
  }
  return formats.get(digits).format(value);
}

function time(ns) {
  const units = ["ns", "µs", "ms", "s"];
  let step = 0;
  for (; Math.abs(ns) >= 999.5 && step < units.length - 1; step++) ns /= 1000;
  return `${decimal(ns, !step || Math.abs(ns) >= 99.95 ? 0 : Math.abs(ns) >= 9.995 ? 1 : 2)} ${units[step]}`;
}

const signed = (value, spell) => (value > 0 ? "+" : value < 0 ? "−" : "") + spell(Math.abs(value));
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${decimal(100 * share, 1)}%`);
const SPELLINGS = {
  time: (ns) => (ns ? time(ns) : "0"),
  change: (ns) => (ns ? signed(ns, time) : "0"),
  growth: (share) => signed(share, (size) => `${decimal(100 * size, 1)}%`),
  share: percent,
  count: (value) => decimal(value, Number.isInteger(value) ? 0 : 1),
  rate: (value) => decimal(value, value >= 100 ? 0 : value >= 1 ? 1 : 3),
  words: (index) => strings[index],
};
const cell = (column, row) => (column.values[row] === null ? "" : SPELLINGS[column.kind](column.values[row]));
const isTime = (column) => ["time", "change"].includes(column?.kind);
const cut = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);

// One grouping's rows, with what the icicle chart and the table need to walk them.
class Tree {
  constructor(columns) {
    Object.assign(this, columns);
    this.kids = new Map([[ROOT, []]]);
    this.parent.forEach((parent, row) => {
      if (!this.kids.has(parent)) this.kids.set(parent, []);
      this.kids.get(parent).push(row);
    });
    for (const rows of this.kids.values()) rows.sort((a, b) => this.size[b] - this.size[a]);
    this.total = this.sizeOf(this.children(ROOT));
    [this.unit, this.ns] = this.total < 1e8 ? ["µs", 1e3] : ["ms", 1e6];
    this.digits = this.total < 1000 * this.ns ? (this.unit === "ms" ? 3 : 2) : 1;
  }

  children(row) { return this.kids.get(row) ?? []; }
  sizeOf(rows) { return rows.reduce((sum, row) => sum + this.size[row], 0); }
  text(row) { return row === ROOT ? "All" : strings[this.name[row]]; }
  wholeText(row) { return strings[this.whole_name[row] ?? this.name[row]]; }
  label(row) { return this.lineage(row).map((each) => this.text(each)).join("/"); }

  // The rows whose whole path holds all the words, which are in lower case.
  matches(words) {
    if (!this.searched) {
      this.searched = [];
      this.parent.forEach((parent, row) => this.searched.push((parent === ROOT ? "" : `${this.searched[parent]}/`) + this.wholeText(row).toLowerCase()));
    }
    return [...this.searched.keys()].filter((row) => words.every((word) => this.searched[row].includes(word)));
  }

  // The entries of the view's work that a row holds, its children's included.
  entries(row) {
    const inside = [];
    this.parent.forEach((parent, each) => inside.push(each === row || (parent !== ROOT && inside[parent])));
    return [...this.row_of_work.keys()].filter((entry) => inside[this.row_of_work[entry]]);
  }

  // Notes the rows that hold any of some entries, so that the others can fade. Null for no pick.
  mark(entries) {
    this.marked = entries?.length ? new Set(entries.flatMap((entry) => this.lineage(this.row_of_work[entry]))) : null;
  }

  faded(row) { return Boolean(this.marked) && !this.marked.has(row); }

  find(label) {
    const whole = (row) => this.lineage(row).map((each) => this.wholeText(each)).join("/");
    return [...this.parent.keys()].find((row) => label.endsWith(this.wholeText(row)) && whole(row) === label);
  }

  lineage(row) {
    const rows = [];
    for (; row !== ROOT; row = this.parent[row]) rows.push(row);
    return rows.reverse();
  }

  // In a table all times have one unit, so that they compare by eye.
  tableCell(column, row) {
    const value = column.values[row];
    if (value === null || !isTime(column)) return cell(column, row);
    const spell = (ns) => decimal(ns / this.ns, this.digits);
    return column.kind === "change" ? signed(value, spell) : spell(value);
  }

  colour(row) {
    return this.tint ? theme.tint(this.tint[row]) : theme.named(this.text(row));
  }
}

const theme = {
  HUES: [255, 205, 160, 295, 85, 350, 230, 125, 45, 320, 182],
  stems: new Map(),

  read() {
    const style = getComputedStyle(document.documentElement);
    for (const name of ["card", "ink", "soft", "line", "accent", "critical", "neutral", "faint"]) {
      this[name] = style.getPropertyValue(`--${name}`).trim();
    }
    const number = (name) => Number(style.getPropertyValue(name));
    this.fills = this.HUES.map((hue) => `oklch(${style.getPropertyValue("--fill")} ${hue})`);
    [this.tintFrom, this.tintTo] = [number("--tint-from"), number("--tint-to")];
    this.font = `12px ${getComputedStyle(document.body).fontFamily}`;
  },

  // Names take the hues in turn, as they are first seen. Repeated layers differ only in their digits, and share one.
  hue(name) {
    const stem = name.replace(/[\d*]/g, "");
    if (!this.stems.has(stem)) this.stems.set(stem, this.stems.size % this.HUES.length);
    return this.stems.get(stem);
  },

  named(name) { return !name || name.startsWith("(") ? this.neutral : this.fills[this.hue(name)]; },

  tint(amount) {
    if (!amount) return this.neutral;
    const lightness = this.tintFrom + (this.tintTo - this.tintFrom) * Math.sqrt(Math.abs(amount));
    return `hsl(${amount > 0 ? 2 : 210} ${this.tintTo > 50 ? 85 : 55}% ${lightness}%)`;
  },
};

function blankCanvas(canvas, height) {
  const scale = Math.min(devicePixelRatio || 1, 16000 / height);
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(canvas.clientWidth * scale);
  canvas.height = Math.round(height * scale);
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = theme.font;
  pen.textBaseline = "middle";
  return pen;
}

// Writes as much of the text as fits, and returns the width that it took.
function write(pen, text, x, y, room, colour = theme.ink) {
  if (room < 14) return 0;
  let shown = cut(text, Math.ceil(room / 3));
  let width = pen.measureText(shown).width;
  for (let length = shown.length; width > room; width = pen.measureText(shown).width) {
    length = Math.min(length - 1, Math.floor((length * room) / width));
    if (length < 2) return 0;
    shown = cut(text, length);
  }
  pen.fillStyle = colour;
  pen.fillText(shown, x, y);
  return width;
}

const tip = {
  show(event, title, detail, facts) {
    const box = byId("tip");
    const lines = facts.filter(([, value]) => value).map((pair) => element("div", {}, ...pair.map((part) => element("span", {}, part))));
    box.replaceChildren(element("b", {}, cut(title, 300)), element("p", {}, cut(detail, 400)), ...lines);
    box.hidden = false;
    box.style.left = "0";
    const { offsetWidth: width, offsetHeight: height } = box;
    box.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - width - 20), 4)}px`;
    box.style.top = `${event.clientY + 18 + height < innerHeight ? event.clientY + 18 : Math.max(event.clientY - height - 10, 4)}px`;
  },
  hide() { byId("tip").hidden = true; },
};
