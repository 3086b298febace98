// Wires the controls to the charts. Picking a row zooms the icicle chart, lights its kernels, marks it in the table
// and shows its details. In another grouping, the pick stays, and the rows that hold none of it fade.

class Charts {
  constructor() {
    const pick = (row) => this.pick(row);
    Object.assign(this, { icicle: new Icicle(pick), timeline: new Timeline(), table: new Table(pick, (words) => this.offerOthers(words)) });
    Object.assign(this, { roofline: new Roofline(pick), details: new Details(() => this.pick(ROOT)), picked: null });
    this.treesOf = data.views.map((view) => view.trees.map((columns) => new Tree(columns)));
    byId("charts").hidden = false;
    byId("heading").textContent = data.heading;
    byId("legend").textContent = data.legend;
    byId("view-choice").hidden = data.views.length < 2;
    byId("views").append(...data.views.map((view) => element("option", {}, cut(view.title, 80))));
    byId("views").onchange = (event) => this.showView(event.target.selectedIndex);
    this.showView(data.first);
    for (const link of document.querySelectorAll("#findings button")) this.link(link);

    let width = byId("charts").clientWidth;
    new ResizeObserver(() => {
      if (width !== byId("charts").clientWidth) requestAnimationFrame(() => this.repaint());
      width = byId("charts").clientWidth;
    }).observe(byId("charts"));
    addEventListener("scroll", tip.hide, { passive: true });
  }

  // A finding's row is looked for in the view on which the page opens, and then in the others.
  link(button) {
    const places = [data.first, ...data.views.keys()].flatMap((index) => this.treesOf[index].map((tree) => [index, tree]));
    const [index, tree] = places.find(([, each]) => each.find(button.dataset.label) !== undefined) ?? [];
    button.hidden = !tree;
    button.onclick = () => {
      this.showView(index);
      this.showTree(tree);
      this.icicle.zoom(tree.find(button.dataset.label));
      byId("charts").scrollIntoView();
    };
  }

  showView(index) {
    const view = data.views[index];
    Object.assign(this, { view, trees: this.treesOf[index], picked: null });
    byId("views").selectedIndex = index;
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
    this.tree = tree ?? new Tree({ title: "", parent: [], columns: [], row_of_work: [] });
    this.table.show(this.tree);
    this.roofline.show(this.tree);
    this.showPick();
  }

  pick(row) {
    this.picked = row === ROOT ? null : { tree: this.tree, row, entries: this.tree.entries(row) };
    this.showPick();
  }

  showPick() {
    const { tree, picked } = this;
    const row = picked?.tree === tree ? picked.row : ROOT;
    tree.mark(picked?.entries);
    this.icicle.show(tree, row);
    this.timeline.single(picked?.entries);
    this.roofline.draw();
    this.table.single(row);
    this.details.show(this.view.work, picked);
  }

  repaint() {
    this.icicle.draw();
    this.timeline.draw();
    this.roofline.draw();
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
