"use strict";
const { sites, drift, faulty, heatmaps } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const short = (value) => Number(value).toExponential(1);
const named = new Set(faulty.flat());

const above = [];
for (const site of sites) {
  while (above.length && above.at(-1).depth >= site.depth) above.pop();
  site.parent = above.at(-1);
  if (site.parent) site.parent.hasChildren = true;
  site.label = site.site || "(root)";
  site.differs = named.has(site.site) || site.status === "differs";
  site.open = site.depth === 0;
  above.push(site);
}
const reveal = (site) => {
  for (let outer = site.parent; outer; outer = outer.parent) outer.open = true;
};
for (const group of faulty) {
  const first = sites.find((site) => site.site === group[0]);
  if (first) reveal(first);
}

function figures(site) {
  const parts = [];
  if (site.gap) parts.push(`formula ${short(site.gap)}`);
  if (site.error) parts.push(`error ${short(site.error)}`, `${drift.length ? "limit" : "honest"} ${short(site.honest)}`);
  if (site.shape) parts.push(`${site.dtype} [${site.shape}]`, `rms ${short(site.rms)}`);
  return parts.join(", ");
}

function shape(parent, tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function drawTree(focus) {
  const word = byId("filter").value.trim().toLowerCase();
  const only = byId("only").checked;
  const filtering = word !== "" || only;
  let hits = 0;
  for (const site of sites) site.shown = !filtering && (!site.parent || (site.parent.shown && site.parent.open));
  for (const site of filtering ? sites : []) {
    if ((only && !site.differs) || !`${site.label} ${site.type}`.toLowerCase().includes(word)) continue;
    hits += 1;
    for (let outer = site; outer && !outer.shown; outer = outer.parent) outer.shown = true;
  }
  const rows = document.createDocumentFragment();
  let focused;
  sites.forEach((site, index) => {
    if (!site.shown) return;
    const row = rows.appendChild(document.createElement("div"));
    row.className = site.differs ? "row differs" : "row";
    row.dataset.index = index;
    row.tabIndex = 0;
    row.style.paddingLeft = `${8 + 16 * site.depth}px`;
    row.setAttribute("role", "treeitem");
    row.setAttribute("aria-level", site.depth + 1);
    if (site.hasChildren && !filtering) row.setAttribute("aria-expanded", site.open);
    const status = site.differs ? "finding" : site.status === "same" ? "" : site.status;
    for (const [name, text] of Object.entries({ name: site.label, type: site.type, status, figures: figures(site) })) {
      if (text) Object.assign(row.appendChild(document.createElement("span")), { className: name, textContent: text });
    }
    if (site === focus) focused = row;
  });
  byId("tree").replaceChildren(rows);
  byId("count").textContent = filtering ? `${hits} of ${sites.length} match` : `${sites.length} in all`;
  focused?.focus();
}

function setUpTree() {
  const toggle = (event) => {
    const site = sites[event.target.closest(".row[aria-expanded]")?.dataset.index];
    if (!site || (event.type === "keydown" && event.key !== "Enter" && event.key !== " ")) return;
    event.preventDefault();
    site.open = !site.open;
    drawTree(site);
  };
  const foldAll = (open) => () => {
    for (const site of sites) site.open = open || site.depth === 0;
    drawTree();
  };
  byId("tree").onclick = byId("tree").onkeydown = toggle;
  byId("filter").oninput = byId("only").onchange = () => drawTree();
  byId("unfold").onclick = foldAll(true);
  byId("fold").onclick = foldAll(false);
  drawTree();
}

/* A horizontal line of a plot's grid, with its label to the left. Returns the label. */
function gridLine(plot, left, right, y, label) {
  shape(plot, "path", { class: "grid", d: `M${left} ${y}H${right}` });
  return shape(plot, "text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label);
}

/* Clears a plot and draws its grid: `count` places across, and powers of ten down. */
function axes(plot, values, count, label) {
  const [width, height, left, right, top, bottom] = [Math.max(plot.clientWidth, 320), 230, 48, 10, 10, 28];
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const high = Math.ceil(logs.reduce((a, b) => Math.max(a, b), -16) + 0.05);
  const low = Math.max(Math.floor(logs.reduce((a, b) => Math.min(a, b), high - 1) - 0.05), -18);
  const step = (width - left - right) / Math.max(count, 1);
  const x = (index) => left + (index + 0.5) * step;
  const y = (value) => top + ((high - Math.max(Math.log10(value), low)) / (high - low)) * (height - top - bottom);
  plot.replaceChildren();
  plot.setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 8)) {
    gridLine(plot, left, width - right, y(10 ** power), `1e${power}`);
  }
  shape(plot, "text", { x: (width + left) / 2, y: height - 6, "text-anchor": "middle" }, label);
  return { x, y, step, left };
}

function drawDrift() {
  const curves = { weights: "error", output: "honest", gradients: "marked" };
  const values = drift.flatMap((point) => Object.keys(curves).map((key) => point[key]));
  const label = `the recorded steps, from ${drift[0].step} to ${drift.at(-1).step}`;
  const { x, y } = axes(byId("drift"), values, drift.length, label);
  for (const [key, name] of Object.entries(curves)) {
    const points = drift.flatMap((point, index) => (point[key] > 0 ? [`${x(index)} ${y(point[key])}`] : []));
    if (points.length) shape(byId("drift"), "path", { class: `dots ${name}`, "stroke-width": 2, d: `M${points.join("L")}h0` });
  }
}

function drawPlot() {
  const plot = byId("plot");
  const points = sites.filter((site) => site.error || site.gap);
  const values = points.flatMap((site) => [site.error, site.honest, site.gap]);
  const { x, y, step, left } = axes(plot, values, points.length, "call sites, in the order of execution");
  const path = (keep, draw) => points.map((site, index) => (keep(site) ? draw(site, x(index)) : "")).join("");
  const half = Math.min(step / 2, 12);
  const dots = { "stroke-width": Math.max(2.5, Math.min(step * 0.7, 7)) };
  const dot = (site, at) => `M${at} ${y(site.error)}h0`;
  shape(plot, "path", { class: "honest", d: path((s) => s.honest, (s, at) => `M${at - half} ${y(s.honest)}h${2 * half}`) });
  shape(plot, "path", { ...dots, class: "dots error", d: path((s) => s.error && !s.differs, dot) });
  shape(plot, "path", { "stroke-width": 7, class: "dots marked", d: path((s) => s.error && s.differs, dot) });
  shape(plot, "path", { class: "gap", d: path((s) => s.gap, (s, at) => `M${at} ${y(s.gap) - 7}l7 7l-7 7l-7 -7z`) });

  const nearest = (event) => points[Math.min(Math.max(Math.floor((event.offsetX - left) / step), 0), points.length - 1)];
  plot.onmousemove = (event) => {
    if (points.length) byId("readout").textContent = `${nearest(event).label}: ${figures(nearest(event))}`;
  };
  plot.onclick = (event) => {
    if (!points.length || !byId("tree")) return;
    byId("filter").value = "";
    byId("only").checked = false;
    reveal(nearest(event));
    drawTree(nearest(event));
  };
}

function drawHeatmap(svg) {
  const { shape: sizes, cells } = heatmaps[svg.dataset.finding];
  const [width, left, top] = [Math.max(svg.clientWidth, 320), 64, 4];
  const [rows, columns] = [cells.length, cells[0].length];
  const [across, down] = [Math.min((width - left - 10) / columns, 60), Math.max(7, Math.min(120 / rows, 30))];
  const [wide, tall] = [across * columns, down * rows];
  const allRows = sizes.slice(0, -1).reduce((a, b) => a * b, 1);
  const most = Math.max(...cells.flat());
  const range = (index, count, total) => `${Math.floor((index * total) / count)} to ${Math.ceil(((index + 1) * total) / count) - 1}`;
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${top + tall + 42}`);
  shape(svg, "rect", { class: "plane", x: left, y: top, width: wide, height: tall });
  cells.forEach((row, i) =>
    row.forEach((value, j) => {
      if (!value) return;
      const box = { x: left + j * across, y: top + i * down, width: across, height: down };
      const cell = shape(svg, "rect", { ...box, class: "cell", "fill-opacity": value / most, "shape-rendering": "crispEdges" });
      shape(cell, "title", {}, `rows ${range(i, rows, allRows)}, columns ${range(j, columns, sizes.at(-1))}: ${short(value)}`);
    }),
  );
  const below = top + tall + 15;
  shape(svg, "text", { x: left - 6, y: top + 10, "text-anchor": "end" }, "row 0");
  if (allRows > 1) shape(svg, "text", { x: left - 6, y: top + tall, "text-anchor": "end" }, allRows - 1);
  shape(svg, "text", { x: left, y: below }, "0");
  shape(svg, "text", { x: left + wide, y: below, "text-anchor": "end" }, sizes.at(-1) - 1);
  shape(svg, "text", { x: left, y: below + 20 }, `Columns: the last dimension. Rows: all the others. Full colour: ${short(most)}.`);
}

function draw() {
  if (byId("drift")) drawDrift();
  if (byId("plot")) drawPlot();
  document.querySelectorAll(".heatmap").forEach(drawHeatmap);
}

if (byId("tree")) setUpTree();
draw();
addEventListener("resize", draw);
