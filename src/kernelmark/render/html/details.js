// The picked row's figures, and its kernels with their ops, shapes and source lines.

// `[[8, 64], [], [64]]` becomes `8×64, 64`. What is not a list of lists of sizes stays as it is.
const briefShapes = (text) => (/^\[\[[\d[\], ]*$/.test(text) ? (text.match(/\d[\d, ]*/g) ?? []).map((shape) => shape.replaceAll(", ", "×")).join(", ") : text);
const fileAndLine = (source) => source.split(/[/\\]/).at(-1);

class Details {
  static PAGE = 30;

  constructor(drop) {
    byId("drop").onclick = drop;
    byId("more-work").onclick = () => this.fill(this.limit + 4 * Details.PAGE);
  }

  show(work, picked) {
    byId("details").hidden = !picked || !work;
    if (byId("details").hidden) return;
    const { tree, row, entries } = picked;
    byId("picked").textContent = cut(tree.label(row), 300);
    const facts = tree.columns.map((column) => [column.title, cell(column, row)]).filter(([, value]) => value);
    byId("facts").replaceChildren(...facts.map(([title, value]) => element("div", {}, element("dt", {}, title), element("dd", {}, value))));
    // Repeated layers run the same kernels on the same shapes, and share a line.
    const lines = new Map();
    for (const entry of entries) {
      const names = [work.whole_name, work.op, work.shapes, work.source].map((column) => column[entry]);
      const key = names.join();
      if (!lines.has(key)) lines.set(key, { kernel: work.name[entry], names, time: 0, runs: 0 });
      lines.get(key).time += work.time[entry];
      lines.get(key).runs += work.runs[entry];
    }
    this.lines = [...lines.values()].sort((a, b) => b.time - a.time);
    this.fill(Details.PAGE);
  }

  fill(limit) {
    this.limit = limit;
    const known = [[1, "op", String], [2, "shapes", briefShapes], [3, "source", fileAndLine]].filter(([at]) => this.lines.some((line) => line.names[at]));
    const words = (tag, text, title = text) => element(tag, { className: "words", title: cut(title, 1000) }, cut(text, 300));
    const head = [words("th", "kernel"), element("th", {}, "mean"), element("th", {}, "runs"), ...known.map(([, title]) => words("th", title))];
    const row = ({ kernel, names, time: ns, runs }) => element(
      "tr",
      {},
      words("td", strings[kernel], strings[names[0]]),
      element("td", {}, time(ns)),
      element("td", {}, SPELLINGS.count(Math.round(10 * runs) / 10)),
      ...known.map(([at, , brief]) => words("td", brief(strings[names[at]]), strings[names[at]])),
    );
    byId("work").tHead.replaceChildren(element("tr", {}, ...head));
    byId("work").tBodies[0].replaceChildren(...this.lines.slice(0, limit).map(row));
    byId("more-work").hidden = this.lines.length <= limit;
  }
}
