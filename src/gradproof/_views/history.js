"use strict";
/* The plots of a training run. `byId`, `shape` and `gridLine` come from report.js, and the data from history.py.
   A value is a number, "nan", "inf" or "-inf", or null where it was not measured. */
const run = JSON.parse(byId("history-data").textContent);

const MARGIN = { left: 60, right: 12, bottom: 24 };
const ROW = 17; /* the height of a row of labels, or of values that are off the scale */
const MOST_REPEATED_ROWS = 6; /* labels that need more rows stand above the first plot only */
const WIDE_RANGE = 100; /* values that span a larger factor than this are easier to read on a log scale */
const NAMED_LINE_LEAD = 2; /* pixels in favour of a highlighted line, or none could be pointed at in a crowd */
const PLOTS = {
  loss: { height: 170, scale: linearOrLogScale },
  rate: { height: 90, scale: (numbers) => linearScale([0, ...numbers]) },
  gradient_norm: { height: 130, scale: linearOrLogScale, sparse: true },
  updates: { height: 240, scale: logScale },
};

/* Numbers */

const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const greatest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const isNumber = (value) => typeof value === "number";

function valueText(value) {
  if (!isNumber(value) || value === 0) return String(value);
  const rounded = Number(value.toPrecision(6));
  const plain = Math.abs(value) >= 0.01 && Math.abs(value) < 1e5;
  return plain ? String(rounded) : rounded.toExponential().replace("+", "");
}

/* The smallest of 1, 2 or 5 times a power of ten that is at least `size`. */
function roundUp(size) {
  const power = 10 ** Math.floor(Math.log10(size));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= size);
}

function multiplesBetween(low, high, spacing) {
  const first = Math.ceil(low / spacing);
  const count = Math.floor(high / spacing) - first + 1;
  return Array.from({ length: count }, (_, index) => (first + index) * spacing);
}

/* Scales. Each says which values it `holds`, the `share` of the height at which one lies, and its `ticks`. */

function linearScale(numbers) {
  const [low, high] = linearRange(least(numbers), greatest(numbers));
  const tick = (value) => [value, valueText(value)];
  return {
    holds: isNumber,
    share: (value) => (value - low) / (high - low),
    ticks: (most) => multiplesBetween(low, high, roundUp((high - low) / most)).map(tick),
  };
}

/* Leaves some room at both ends, and enough around a constant for its ticks to differ. */
function linearRange(low, high) {
  if (low === 0 && high === 0) return [0, 1];
  const constant = high - low < 1e-4 * Math.abs(high);
  const room = constant ? 0.1 * Math.abs(high) : 0.06 * (high - low);
  return [low >= 0 ? Math.max(low - room, 0) : low - room, high + room];
}

function logScale(numbers) {
  const powers = numbers.filter((value) => value > 0).map(Math.log10);
  const [low, high] = [Math.floor(least(powers) - 0.02), Math.ceil(greatest(powers) + 0.02)];
  const tick = (power) => [10 ** power, `1e${power}`];
  return {
    holds: (value) => isNumber(value) && value > 0,
    share: (value) => (Math.log10(value) - low) / (high - low),
    ticks: (most) => multiplesBetween(low, high, Math.ceil((high - low) / most)).map(tick),
  };
}

function linearOrLogScale(numbers) {
  const positive = numbers.filter((value) => value > 0);
  const wide = greatest(positive) > WIDE_RANGE * least(positive);
  return wide && least(numbers) >= 0 ? logScale(numbers) : linearScale(numbers);
}

/* The step axis, which all plots share. It also reaches a mark that lies outside the history. */
function stepAxis(width) {
  const steps = [run.first, run.last, ...run.marks.map((mark) => mark.step)];
  const [first, last] = [least(steps), greatest(steps)];
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const inset = 8; /* keeps the first and the last point clear of the edges */
  const share = (step) => (first === last ? 0.5 : (step - first) / (last - first));
  const mostTicks = (right - left) / (30 + 8 * String(last).length);
  return {
    left,
    right,
    x: (step) => left + inset + share(step) * (right - left - 2 * inset),
    ticks: multiplesBetween(first, last, roundUp(Math.max((last - first) / mostTicks, 1))),
  };
}

/* The value axis of one plot, from `top` down. What its scale cannot hold gets a row above or below it. */
function valueAxis(key, top) {
  const values = run.plots[key].lines.flatMap((line) => line.values).filter((value) => value !== null);
  const scale = PLOTS[key].scale(values.filter(isNumber));
  const offScale = new Set(values.filter((value) => !scale.holds(value)));
  const height = values.some(scale.holds) ? PLOTS[key].height : 0;
  const upper = ["nan", "inf"].filter((value) => offScale.has(value));
  const lower = [...offScale].filter((value) => !upper.includes(value)).sort().reverse();
  const scaleBottom = top + ROW * upper.length + height;
  const rows = new Map([
    ...upper.map((value, index) => [value, top + ROW * index]),
    ...lower.map((value, index) => [value, scaleBottom + ROW * (index + 1)]),
  ]);
  return {
    top,
    bottom: Math.max(scaleBottom + ROW * lower.length, top + 2 * ROW) + 8,
    rows,
    ticks: height ? scale.ticks(Math.max(height / 30, 5)) : [],
    y: (value) => rows.get(value) ?? scaleBottom - height * scale.share(value),
  };
}

/* The grid */

function drawStepTicks(svg, across, down) {
  for (const step of across.ticks) {
    const x = across.x(step);
    shape(svg, "path", { class: "grid", d: `M${x} ${down.top - 6}V${down.bottom}` });
    const label = shape(svg, "text", { class: "step", x, y: down.bottom + 14, "text-anchor": "middle" }, step);
    label.setAttribute("x", Math.min(x, across.right + MARGIN.right - label.getComputedTextLength() / 2));
  }
  shape(svg, "text", { x: 0, y: down.bottom + 14 }, "step");
}

function drawValueTicks(svg, across, down) {
  const tick = (value, text) => gridLine(svg, across.left, across.right, down.y(value), text);
  for (const [value, text] of down.ticks) tick(value, text);
  for (const [value, y] of down.rows) {
    shape(svg, "rect", { class: "plane", x: across.left, y: y - 6, width: across.right - across.left, height: 12 });
    tick(value, valueText(value)).setAttribute("class", isNumber(value) ? "off-scale" : "off-scale not-finite");
  }
}

/* Findings and warnings */

/* Gives each mark's label a place beside its line, in the first row that has room for it. */
function placeLabels(svg, across) {
  const placed = [];
  for (const mark of run.marks) {
    const width = labelWidth(svg, mark.label);
    const x = across.x(mark.step);
    const start = x + width + 4 <= across.right ? x + 4 : Math.max(x - width - 4, 0);
    const inTheWay = placed.filter((other) => start < other.start + other.width + 16 && other.start < start + width + 16);
    let row = 0;
    while (inTheWay.some((other) => other.row === row)) row += 1;
    placed.push({ ...mark, x, start, width, row });
  }
  return placed;
}

function labelWidth(svg, text) {
  const probe = shape(svg, "g", { class: "label" });
  const width = shape(probe, "text", {}, text).getComputedTextLength() + 4;
  probe.remove();
  return width;
}

const rowsOf = (marks) => Math.max(greatest(marks.map((mark) => mark.row)) + 1, 0);

function drawMarks(svg, marks, bottom, labelled) {
  /* Findings come first in `marks`, and are drawn last, so that no warning covers one. */
  for (const mark of [...marks].reverse()) {
    const d = `M${mark.x} ${labelled ? ROW * mark.row + 8 : 0}V${bottom}`;
    shape(svg, "path", { class: `mark of-${mark.of}`, d });
  }
  if (labelled) marks.forEach((mark) => drawLabel(svg, mark));
}

/* The box keeps other lines from running through the text, and the dot shows which line the label belongs to. */
function drawLabel(svg, mark) {
  const label = shape(svg, "g", { class: `label of-${mark.of}` });
  shape(label, "rect", { x: mark.start, y: ROW * mark.row, width: mark.width, height: ROW - 1 });
  shape(label, "text", { x: mark.start + 2, y: ROW * mark.row + 12 }, mark.label);
  shape(label, "circle", { cx: mark.x, cy: ROW * mark.row + 8, r: 3 });
  shape(label, "title", {}, `step ${mark.step}`);
}

/* Lines */

/* Where a line's values lie. A point is `joined` to the one before it if both are on the scale. */
function pointsOf(line, steps, across, down) {
  const points = [];
  line.values.forEach((value, index) => {
    if (value === null) return;
    const onScale = !down.rows.has(value);
    const joined = onScale && Boolean(points.at(-1)?.onScale);
    points.push({ step: steps[index], value, x: across.x(steps[index]), y: down.y(value), onScale, joined });
  });
  return points;
}

/* A point that is joined to no other is drawn as a dot. So is each of a `sparse` line, whose slopes were not measured. */
function drawLine(parent, points, classes, sparse = false) {
  const place = (point) => `${point.x.toFixed(1)} ${point.y.toFixed(1)}`;
  const dots = points.filter((point, index) => sparse || (!point.joined && !points[index + 1]?.joined));
  const group = shape(parent, "g", { class: `series ${classes}` });
  shape(group, "path", { d: points.map((point) => (point.joined ? "L" : "M") + place(point)).join("") });
  if (dots.length) shape(group, "path", { class: "dots", d: dots.map((point) => `M${place(point)}h0`).join("") });
}

function classesOf(line) {
  if (line.namedBy) return `of-${line.namedBy}`;
  return line.name ? "layer" : "";
}

/* Pointing */

/* How far `at` is from the segment between two points, and which of the two is the nearer. */
function reach(at, from, to) {
  const dx = to.x - from.x;
  const dy = to.y - from.y;
  const along = clamp(((at.x - from.x) * dx + (at.y - from.y) * dy) / (dx * dx + dy * dy || 1), 0, 1);
  const distance = Math.hypot(from.x + along * dx - at.x, from.y + along * dy - at.y);
  return { distance, point: along < 0.5 ? from : to };
}

/* Of lines that coincide, the one on top wins. */
function nearestOf(lines, at) {
  let best = { distance: Infinity };
  for (const line of lines) {
    const lead = line.namedBy ? NAMED_LINE_LEAD : 0;
    line.points.forEach((point, index) => {
      const found = reach(at, point.joined ? line.points[index - 1] : point, point);
      if (found.distance - lead <= best.distance) best = { distance: found.distance - lead, point: found.point, line };
    });
  }
  return best;
}

function followPointer(svg, lines, readout) {
  const overlay = shape(svg, "g", { class: "pointed" });
  svg.onpointermove = svg.onpointerdown = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const { line, point } = nearestOf(lines, { x: at.x, y: at.y });
    if (!line) return;
    overlay.replaceChildren();
    if (line.name) drawLine(overlay, line.points, "");
    shape(overlay, "circle", { cx: point.x, cy: point.y, r: 4 });
    readout.textContent = `${line.name ? `${line.name}, ` : ""}step ${point.step}: ${valueText(point.value)}`;
  };
  svg.onpointerleave = () => overlay.replaceChildren();
}

/* The plots */

function drawHistoryPlot(key, across, marks, labelled) {
  const svg = byId(`history-${key}`);
  const down = valueAxis(key, (labelled ? ROW * rowsOf(marks) : 0) + 12);
  const { steps } = run.plots[key];
  const lines = run.plots[key].lines.map((line) => ({ ...line, points: pointsOf(line, steps, across, down) }));
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${across.right + MARGIN.right} ${down.bottom + MARGIN.bottom}`);
  /* The more layers there are, the fainter each one, so that the bulk of them stays see-through. */
  svg.style.setProperty("--faint", clamp(2.5 / Math.sqrt(lines.length), 0.2, 0.8));
  drawStepTicks(svg, across, down);
  drawValueTicks(svg, across, down);
  drawMarks(svg, marks, down.bottom, labelled);
  for (const line of lines) drawLine(svg, line.points, classesOf(line), PLOTS[key].sparse);
  if (!lines.length) shape(svg, "text", { x: across.left + 14, y: down.top + ROW + 4 }, "not measured");
  followPointer(svg, lines, byId(`readout-${key}`));
}

function drawHistory() {
  const first = byId("history-loss");
  const across = stepAxis(Math.max(first.clientWidth, 280));
  const marks = placeLabels(first, across);
  for (const key of Object.keys(PLOTS)) {
    drawHistoryPlot(key, across, marks, key === "loss" || rowsOf(marks) <= MOST_REPEATED_ROWS);
  }
}

byId("history").classList.toggle("highlighting", run.plots.updates.lines.some((line) => line.namedBy));
drawHistory();
addEventListener("resize", drawHistory);
