// Wires the controls to the charts. Picking a row zooms the icicle chart, lights its kernels and marks it in the table.

class Charts {
  constructor() {
    const pick = (row) => this.pick(row);
    Object.assign(this, { icicle: new Icicle(pick), timeline: new Timeline(), table: new Table(pick, (words) => this.offerOthers(words)) });
    byId("charts").hidden = false;
    byId("heading").textContent = data.heading;
    byId("legend").textContent = data.legend;
    byId("view-choice").hidden = data.views.length < 2;
    byId("views").append(...data.views.map((view) => element("option", {}, cut(view.title, 80))));
    byId("views").onchange = (event) => this.showView(data.views[event.target.selectedIndex]);
    byId("views").selectedIndex = data.first;
    this.showView(data.views[data.first]);

    let width = byId("charts").clientWidth;
    new ResizeObserver(() => {
      if (width !== byId("charts").clientWidth) requestAnimationFrame(() => this.repaint());
      width = byId("charts").clientWidth;
    }).observe(byId("charts"));
    addEventListener("scroll", tip.hide, { passive: true });
  }

  showView(view) {
    this.trees = view.trees.map((columns) => new Tree(columns));
    byId("caption").textContent = view.caption;
    byId("view-details").innerHTML = view.details;
    byId("view-details").hidden = !view.details;
    byId("grouping-choice").hidden = view.trees.length < 2;
    byId("icicle-card").hidden = byId("table-card").hidden = !view.trees.length;
    const button = (tree) => element("button", { onclick: () => this.showTree(tree) }, tree.title);
    byId("groupings").replaceChildren(...this.trees.map(button));
    for (const name of view.trees[0]?.name.slice(0, 100) ?? []) theme.hue(strings[name]);
    this.timeline.show(view.replay);
    this.showTree(this.trees.find((tree) => tree.title === this.tree?.title) ?? this.trees[0]);
  }

  // A search that finds nothing in this grouping may find the op or the kernels in another.
  offerOthers(words) {
    const counted = words.length && !this.tree.matches(words).length ? this.trees.map((tree) => [tree, tree.matches(words).length]) : [];
    const offer = ([tree, count]) => element("button", { onclick: () => this.showTree(tree) }, `${tree.title} (${decimal(count, 0)})`);
    const offers = counted.filter(([, count]) => count).map(offer);
    byId("elsewhere").replaceChildren("Other groupings have matches:", ...offers);
    byId("elsewhere").hidden = !offers.length;
  }

  showTree(tree) {
    [...byId("groupings").children].forEach((button, index) => (button.ariaPressed = this.trees[index] === tree));
    this.tree = tree ?? new Tree({ title: "", parent: [], columns: [] });
    this.table.show(this.tree);
    this.pick(ROOT);
  }

  pick(row) {
    this.icicle.show(this.tree, row);
    this.timeline.single(this.tree, row);
    this.table.single(row);
  }

  repaint() {
    this.icicle.draw();
    this.timeline.draw();
    this.table.fill(this.table.limit);
  }
}

let charts = null;

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  Object.assign(byId("theme"), { hidden: false, textContent: dark ? "Light" : "Dark", onclick: () => setTheme(!dark) });
  theme.read();
  charts?.repaint();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(prefersDark.matches);
setTheme(prefersDark.matches);
if (data.views.length) charts = new Charts();
