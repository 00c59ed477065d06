// The cohort's scatter plot, with its legend and the details panel of the selected slide.
"use strict";
const { slideIds, patientIds, coordinates, neighborIndices, colorings } = JSON.parse(
  document.getElementById("cohort").textContent,
);
const [canvas, legend, panel, matchList] = ["map", "legend", "selection", "matches"].map((id) => document.getElementById(id));
const form = document.querySelector("form");
const { by: coloringSelect, search, count } = form.elements;
const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6a3d9a",
  "#b5bd22", "#8c564b", "#17e0c8", "#e7298a", "#222222"];
const GRADIENT = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#f0d91e"];
const [RARE_COLOR, MISSING_COLOR, FILTERED_COLOR] = ["#a4a4ac", "#d8d8de", "#ececf0"];
const MARGIN = 40;
const MAX_MATCH_COUNT = 10;
const baseRadius = Math.max(3, Math.min(14, 380 / Math.sqrt(slideIds.length)));
const points = coordinates.map(([x, y]) => [x, 1 - y].map((value) => MARGIN + value * (canvas.width - 2 * MARGIN)));
let selectedGroup = null; // index of the legend entry that filters the plot
let selectedIndex = null; // index in slideIds

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function formatValue({ values, groups }, slideIndex) {
  const value = values[slideIndex];
  return value === null ? "no value" : groups ? groups[value][0] : String(value);
}

function getColor({ groups, range }, value) {
  if (value === null) return MISSING_COLOR;
  if (groups) return PALETTE[value] ?? (value === selectedGroup ? PALETTE[5] : RARE_COLOR);
  const fraction = (value - range[0]) / (range[1] - range[0] || 1);
  return GRADIENT[Math.max(0, Math.min(GRADIENT.length - 1, Math.floor(fraction * GRADIENT.length)))];
}

function listVisibleIndices() {
  const [query, { values }] = [search.value.trim().toLowerCase(), colorings[coloringSelect.value]];
  const matchesQuery = (index) => `${slideIds[index]} ${patientIds[index]}`.toLowerCase().includes(query);
  return [...slideIds.keys()].filter((index) => (selectedGroup === null || values[index] === selectedGroup) && matchesQuery(index));
}

function drawPlot() {
  const context = canvas.getContext("2d");
  const [coloring, visibleIndices] = [colorings[coloringSelect.value], listVisibleIndices()];
  const traceCircle = (index, radius) => {
    context.beginPath();
    context.arc(...points[index], radius, 0, 2 * Math.PI);
  };
  const drawDot = (index, color, radius) => {
    traceCircle(index, radius);
    context.fillStyle = color;
    context.fill();
  };
  context.clearRect(0, 0, canvas.width, canvas.height);
  if (visibleIndices.length < slideIds.length) {
    for (const index of slideIds.keys()) drawDot(index, FILTERED_COLOR, baseRadius);
  }
  const radius = visibleIndices.length < 100 ? Math.max(baseRadius, 8) : baseRadius;
  const dots = visibleIndices.map((index) => [index, getColor(coloring, coloring.values[index])]);
  const isGray = ([, color]) => color === RARE_COLOR || color === MISSING_COLOR;
  for (const [index, color] of dots.sort((a, b) => isGray(b) - isGray(a))) drawDot(index, color, radius);
  for (const index of selectedIndex === null ? [] : [selectedIndex, ...neighborIndices[selectedIndex]]) {
    traceCircle(index, radius + (index === selectedIndex ? 12 : 3));
    context.lineWidth = index === selectedIndex ? 5 : 2;
    context.stroke();
  }
  count.value = `${visibleIndices.length.toLocaleString("en")} of ${slideIds.length.toLocaleString("en")} slides`;
}

function renderLegend() {
  const { groups, range, values } = colorings[coloringSelect.value];
  const createSwatch = (color) => createElement("span", { className: "swatch", style: `background: ${color}` });
  const buttons = groups?.map(([name, size], group) => {
    const onclick = () => {
      selectedGroup = selectedGroup === group ? null : group;
      buttons.forEach((button, index) => (button.ariaPressed = index === selectedGroup));
      renderMatches();
    };
    const properties = { onclick, ariaPressed: false, className: PALETTE[group] ? "" : "rare" };
    return createElement("button", properties, createSwatch(PALETTE[group] ?? RARE_COLOR), `${name} (${size})`);
  });
  const rangeLabels = range?.map((limit, index) => createElement("span", {}, `${"≤≥"[index]} ${+limit.toPrecision(3)}`));
  const colorbar = { className: "colorbar", style: `--gradient: linear-gradient(to right, ${GRADIENT})` };
  legend.replaceChildren(...(buttons ?? [createElement("div", colorbar, ...rangeLabels)]));
  const addNote = (color, text) => legend.prepend(createElement("div", { className: "muted" }, createSwatch(color), text));
  if (groups?.length > PALETTE.length) addNote(RARE_COLOR, `${groups.length - PALETTE.length} rarer values`);
  if (values.includes(null)) addNote(MISSING_COLOR, `no value (${values.filter((value) => value === null).length})`);
}

function createSlideButton(index) {
  return createElement("button", { type: "button", className: "slide", value: index, title: slideIds[index] }, slideIds[index]);
}

function selectSlide(index) {
  selectedIndex = index;
  drawPlot();
  if (index === null) {
    return panel.replaceChildren(createElement("p", { className: "muted screen-only" }, "Click a dot, or find a slide, to see its nearest slides."));
  }
  const details = colorings.map((coloring) => createElement("div", {}, `${coloring.name}: ${formatValue(coloring, index)}`));
  const neighborItems = neighborIndices[index].map((neighborIndex) => {
    const prefix = patientIds[neighborIndex] === patientIds[index] ? "same patient, " : "";
    const text = prefix + formatValue(colorings[coloringSelect.value], neighborIndex);
    const value = createElement("span", { className: "muted", title: text }, text);
    return createElement("li", {}, createElement("div", {}, createSlideButton(neighborIndex), value));
  });
  panel.replaceChildren(
    createElement("h3", {}, `Nearest to ${slideIds[index]}`),
    createElement("ol", {}, ...neighborItems),
    createElement("h3", {}, "This slide"),
    ...details,
  );
}

// Scroll as little as possible to show the map and the neighbors. If both do not fit, show the neighbors.
function scrollToSelection() {
  for (const element of [canvas, ...panel.querySelectorAll("ol, h3:first-child")]) element.scrollIntoView({ block: "nearest" });
}

// List the slides that match the search, starting with an exact match of the id. Select a sole match.
function renderMatches() {
  const query = search.value.trim().toLowerCase();
  const isExact = (index) => slideIds[index].toLowerCase() === query;
  const indices = query ? listVisibleIndices().sort((a, b) => isExact(b) - isExact(a)) : [];
  matchList.replaceChildren(...indices.slice(0, MAX_MATCH_COUNT).map(createSlideButton));
  if (indices.length > MAX_MATCH_COUNT) matchList.append(`and ${(indices.length - MAX_MATCH_COUNT).toLocaleString("en")} more`);
  selectSlide(selectedIndex ?? (indices.length === 1 ? indices[0] : null));
}

// Move the focus among the search box and its matches with the up and down arrow keys.
function moveSearchFocus(event) {
  const controls = [search, ...matchList.children];
  const [index, step] = [controls.indexOf(event.target), { ArrowDown: 1, ArrowUp: -1 }[event.key]];
  if (index < 0 || !step) return;
  event.preventDefault();
  controls[index + step]?.focus();
}

// Return the index of the nearest visible dot within 14 CSS pixels of the pointer, or null.
function findSlideAtPointer({ offsetX, offsetY }) {
  const scale = canvas.width / canvas.clientWidth;
  let [nearestIndex, minDistance] = [null, 14 * scale];
  for (const index of listVisibleIndices()) {
    const distance = Math.hypot(points[index][0] - offsetX * scale, points[index][1] - offsetY * scale);
    if (distance < minDistance) [nearestIndex, minDistance] = [index, distance];
  }
  return nearestIndex;
}

coloringSelect.append(...colorings.map(({ name }, index) => new Option(name, index)));
coloringSelect.onchange = () => {
  selectedGroup = null;
  renderLegend();
  renderMatches();
};
search.oninput = () => {
  selectedIndex = null;
  renderMatches();
};
form.onkeydown = moveSearchFocus;
form.onsubmit = (event) => {
  event.preventDefault();
  matchList.firstElementChild?.click();
};
canvas.onclick = (event) => {
  selectSlide(findSlideAtPointer(event));
  if (selectedIndex !== null) scrollToSelection();
};
canvas.onmousemove = (event) => (canvas.title = slideIds[findSlideAtPointer(event)] ?? "");
document.addEventListener("click", ({ target }) => {
  if (!target.matches("button.slide")) return;
  selectSlide(Number(target.value));
  if (!matchList.contains(target)) panel.focus({ preventScroll: true }); // the button was removed, or scrolls out of view
  scrollToSelection();
});
coloringSelect.onchange();
