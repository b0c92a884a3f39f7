"use strict";
// Names come from users' files, so they only ever become text nodes.

const runs = JSON.parse(document.getElementById("runs").textContent);
const PALETTE = ["#2f6fde", "#e8762c", "#1f9d6b", "#c43d8f", "#7a5af8", "#b8960c", "#0ba5b7", "#667085"];
runs.forEach((run, index) => (run.colour = PALETTE[index % PALETTE.length]));
const partings = runs.filter((run) => run.parting);
const TIME_PARTS = [
  ["compute", "computing", "#7f8ea8"],
  ["comm", "communicating", "#f2b53c"],
  ["data", "waiting for data", "#d6453d"],
  ["save", "saving", "#56c2c9"],
];

function make(tag, attributes, ...children) {
  const isSvg = ["svg", "line", "polyline", "circle", "text", "rect", "image"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child != null));
  return node;
}

const dot = (colour) => make("span", { class: "dot", style: `background:${colour}` });
const card = (title, ...content) => make("div", { class: "card" }, title && make("h3", {}, title), content);
const note = (...text) => make("p", { class: "note" }, text);
const titleOf = (name) => (name === "samples_per_s" ? "samples a second" : name === "map" ? "mAP" : name);
const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);

function number(value) {
  if (value == null) return "–";
  if (value !== 0 && Math.abs(value) < 1e-3) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function table(header, rows) {
  const line = (tag) => (cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  return make("table", { class: "list" }, line("th")(header), rows.map(line("td")));
}

function onHover(node, describe) {
  const tip = document.getElementById("tip");
  node.addEventListener("pointermove", (event) => {
    tip.replaceChildren(...describe(event).map((line) => make("div", {}, line)));
    tip.hidden = false;
    const fitsRight = event.clientX + 14 + tip.offsetWidth < innerWidth;
    tip.style.left = `${Math.max(0, fitsRight ? event.clientX + 14 : event.clientX - 14 - tip.offsetWidth)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  });
  node.addEventListener("pointerleave", () => (tip.hidden = true));
  return node;
}

/** Round numbers from at most `low` to at least `high`. */
function ticks(low, high) {
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [low - Math.abs(low) / 10, high + (Math.abs(high) / 10 || 1)];
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = power * [1, 2, 5, 10].find((multiple) => (high - low) / (power * multiple) <= 5.001);
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

function chart(name) {
  const series = runs.flatMap((run) => Object.entries(curves(run, name)).map(([mode, points]) => ({ run, mode, points })));
  const values = series.flatMap(({ points }) => points.map((point) => point[1]));
  const lastStep = Math.max(1, ...series.map(({ points }) => points.at(-1)[0]));
  const least = name === "samples_per_s" ? 0 : Math.min(...values);
  const levels = ticks(least, Math.max(...values));
  const [width, height, left, right, top, bottom] = [360, 200, 48, 350, 8, 178];
  const x = (step) => left + ((right - left) * step) / lastStep;
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const hasValidation = series.some(({ mode }) => mode === "val");

  const draw = ({ run, mode, points }) => [
    make("polyline", {
      points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" "),
      stroke: run.colour,
      "stroke-width": mode === "val" ? 2 : 1.4,
      opacity: mode === "train" && hasValidation ? 0.4 : 1,
    }),
    (points.length === 1 || (mode === "val" && points.length <= 40) ? points : []).map(([step, value]) =>
      make("circle", { cx: x(step), cy: y(value), r: 2.6, fill: run.colour }),
    ),
  ];
  const cursor = make("line", { class: "cursor", y1: top, y2: bottom, visibility: "hidden" });
  const svg = make(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${name} by step` },
    levels.map((level) => [
      make("line", { class: "rule", x1: left, x2: right, y1: y(level), y2: y(level) }),
      make("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, number(level)),
    ]),
    ticks(0, lastStep)
      .filter((step) => step <= lastStep && Number.isInteger(step))
      .map((step) => make("text", { x: x(step), y: height - 6, "text-anchor": x(step) > right - 15 ? "end" : "middle" }, number(step))),
    series.map(draw),
    partings
      .filter(({ parting }) => parting.step <= lastStep)
      .map(({ parting, colour }) => make("line", { class: "parting", x1: x(parting.step), x2: x(parting.step), y1: top, y2: bottom, stroke: colour })),
    cursor,
  );
  svg.addEventListener("pointerleave", () => cursor.setAttribute("visibility", "hidden"));
  onHover(svg, (event) => {
    const box = svg.getBoundingClientRect();
    const at = Math.min(right, Math.max(left, ((event.clientX - box.left) * width) / box.width));
    for (const [key, value] of [["x1", at], ["x2", at], ["visibility", "visible"]]) cursor.setAttribute(key, value);
    return series.map(({ run, mode, points }) => {
      const [step, value] = points.reduce((a, b) => (Math.abs(x(b[0]) - at) < Math.abs(x(a[0]) - at) ? b : a));
      return [dot(run.colour), make("b", {}, number(value)), ` ${mode} at step ${number(step)}`, runs.length > 1 ? `, ${run.name}` : null];
    });
  });
  return card(titleOf(name), svg);
}

function curves(run, name) {
  return Object.hasOwn(run.log.curves, name) ? run.log.curves[name] : {};
}

const rankSeconds = (run, rank) => TIME_PARTS.map(([key]) => run.log.seconds[key]?.[rank] ?? 0);
const sum = (values) => values.reduce((a, b) => a + b, 0);

function overview() {
  const found = ["accuracy", "map"].filter((name) => runs.some((run) => curves(run, name).val));
  const scores = found.length ? found : ["accuracy"];
  const row = (run) => {
    const seconds = sum(rankSeconds(run, 0));
    const lastAndBest = (name) => {
      const values = curves(run, name).val?.map((point) => point[1]);
      return [number(values?.at(-1)), number(values && Math.max(...values))];
    };
    return [
      [dot(run.colour), run.name],
      run.log.has_training ? number(run.log.steps) : "–",
      seconds ? duration(seconds) : "–",
      number(curves(run, "loss").train?.at(-1)[1]),
      ...scores.flatMap(lastAndBest),
    ];
  };
  const headers = scores.map(titleOf).flatMap((name) => [`Last ${name}`, `Best ${name}`]);
  return card(null, table(["Run", "Steps", "Training time", "Last training loss", ...headers], runs.map(row)));
}

function plain(value) {
  if (value == null) return "–";
  if (Array.isArray(value)) return `[${value.map(plain).join(", ")}]`;
  if (typeof value !== "object") return String(value);
  return Object.entries(value).map(([key, inner]) => (key === "type" ? inner : `${key} ${plain(inner)}`)).join(", ");
}

function differences() {
  const known = runs.filter((run) => run.settings);
  const values = (key) => known.map((run) => plain(run.settings[key]));
  const keys = [...new Set(known.flatMap((run) => Object.keys(run.settings)))].filter((key) => new Set(values(key)).size > 1);
  if (keys.length === 0) return null;
  const header = ["Key", ...known.map((run) => [dot(run.colour), run.name])];
  return [make("h2", {}, "How the recipes differ"), card(null, table(header, keys.map((key) => [key, ...values(key)])))];
}

function timeSplit(run) {
  const bar = (rank) => {
    const seconds = rankSeconds(run, rank);
    const parts = TIME_PARTS.map(([, , colour], index) => make("div", { style: `width:${(100 * seconds[index]) / sum(seconds)}%;background:${colour}` }));
    const describe = () => TIME_PARTS.map(([, label, colour], index) => [dot(colour), `${percent(seconds[index] / sum(seconds))} ${label}, ${duration(seconds[index])}`]);
    return [make("span", {}, `rank ${rank}`), onHover(make("div", { class: "bar" }, parts), describe), make("span", {}, `${percent(seconds[0] / sum(seconds))} computing`)];
  };
  return card([dot(run.colour), run.name], make("div", { class: "split" }, run.log.seconds.compute.map((_, rank) => bar(rank))));
}

function confusionMatrix({ classes, confusion }) {
  const cell = (count, row, column) => {
    const share = count / (classes[row].count || 1);
    const tint = `rgb(${row === column ? "47 111 222" : "214 69 61"} / ${count ? 0.1 + 0.9 * share : 0})`;
    const describe = () => [`${count} of ${classes[row].count} ${classes[row].name} taken for ${classes[column].name} (${percent(share)})`];
    return onHover(make("td", { style: `background:${tint}${share > 0.6 ? ";color:#fff" : ""}` }, count ? String(count) : ""), describe);
  };
  const header = make("tr", {}, make("th", {}), classes.map(({ name }) => make("th", { class: "column" }, make("span", {}, name))), ["recall", "precision"].map((name) => make("th", { class: "score" }, name)));
  const rows = confusion.map((counts, row) =>
    make("tr", {}, make("th", {}, classes[row].name), counts.map((count, column) => cell(count, row, column)), [classes[row].recall, classes[row].precision].map((share) => make("td", { class: "score" }, percent(share)))),
  );
  return card("Confusion matrix", note("Rows are true classes, and columns the model's guesses."), make("table", { class: "matrix" }, header, rows));
}

function confusedPairs({ class_count, most_confused }) {
  const describe = ({ label, guess, count, of }) => [label, guess, String(count), percent(count / of)];
  return card(`The most confused of ${class_count} classes`, table(["True class", "Taken for", "Samples", "Share of the class"], most_confused.map(describe)));
}

function foundBoxes({ details: { examples }, images }) {
  const figure = ({ url, size: [width, height], truth }, position) => {
    const { path, boxes } = examples[position];
    const letter = Math.max(width, height) / 22;
    const draw = ({ label, score, bbox: [x, y, across, down] }) => [
      make("rect", { class: "found", x, y, width: across, height: down }),
      make("text", { x: x + letter / 4, y: y + letter, style: `font-size:${letter}px;stroke-width:${letter / 5}px` }, `${label} ${Math.round(100 * score)}%`),
    ];
    const svg = make(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": path },
      make("image", { href: url, width, height }),
      truth.map(([x, y, right, bottom]) => make("rect", { class: "truth", x, y, width: right - x, height: bottom - y })),
      boxes.map(draw),
    );
    return onHover(make("figure", {}, svg), () => [path]);
  };
  const text = "Orange boxes were found with a score of 30% or more. Dashed ones are the true boxes.";
  return images.length ? card("Some images", note(text), make("div", { class: "gallery boxes" }, images.map(figure))) : null;
}

function gallery({ details: { mistakes }, images }) {
  const figure = ({ path, label, prediction, score }, position) => {
    const caption = make("figcaption", {}, make("b", {}, label), make("div", { class: "wrong" }, `→ ${prediction}, ${percent(score)}`));
    const picture = images[position] && make("img", { src: images[position], alt: label });
    return onHover(make("figure", {}, picture, caption), () => [path]);
  };
  const text = mistakes.length ? "The wrong guesses that the model was surest of, under their true class." : "There were none.";
  return card("Worst mistakes", note(text), make("div", { class: "gallery" }, mistakes.map(figure)));
}

function details(run) {
  const { classes, mistakes } = run.details;
  if (run.task === "detection") {
    const rows = classes.filter(({ count }) => count).map(({ name, count, ap, ap50 }) => [name, String(count), percent(ap), percent(ap50)]);
    return [card("Average precision", table(["Class", "Boxes", "AP", "AP50"], rows)), foundBoxes(run)];
  }
  if (run.task === "text recognition") {
    const rows = mistakes.map(({ label, prediction, path }) => [label, prediction, path]);
    return card("Worst mistakes", rows.length ? table(["Text", "Read as", "Image"], rows) : note("There were none."));
  }
  return [(run.details.most_confused ? confusedPairs : confusionMatrix)(run.details), gallery(run)];
}

const names = new Set(["loss", "accuracy", ...runs.flatMap((run) => Object.keys(run.log.curves))]);
const timed = runs.filter((run) => run.log.seconds.compute && sum(rankSeconds(run, 0)) > 0);
const sections = [
  overview(),
  differences(),
  make("h2", {}, "Curves"),
  note("By training step. Where a chart has both, training is pale and validation strong. Point at a chart for its values."),
  partings.map((run) => note(dot(run.colour), `${run.name} ${run.parting.text}. A dashed line marks that step.`)),
  make("div", { class: "grid" }, [...names].filter((name) => runs.some((run) => Object.hasOwn(run.log.curves, name))).map(chart)),
  timed.length === 0 ? null : [
    make("h2", {}, "Where the time went"),
    make("p", { class: "note legend" }, TIME_PARTS.map(([, label, colour]) => make("span", {}, dot(colour), label))),
    make("div", { class: "grid" }, timed.map(timeSplit)),
  ],
  runs.filter((run) => run.details).map((run) => [
    make("h2", {}, dot(run.colour), `${run.name}: the last validation`),
    make("div", { class: "stack" }, details(run)),
  ]),
];
document.querySelector("main").append(make("div", {}, sections));
