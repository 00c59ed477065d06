// The slide list: sorting, filtering and incremental rendering.
const { slides, slideCount, failureCount, targets, flags, models, verdicts } = JSON.parse(getElement("cohort").textContent);
const [form, headerRow, tableBody] = ["form", "thead tr", "tbody"].map((selector) => document.querySelector(selector));
const { search, target, prediction, outcome, flag, verdict, count } = form.elements;
const [minConfidence, maxConfidence] = ["min-confidence", "max-confidence"].map(getElement);
const FILTERS = [search, prediction, minConfidence, maxConfidence, outcome, flag, verdict];
const ROW_BATCH_SIZE = 200; // laying out thousands of rows takes seconds
const { compare } = new Intl.Collator("en", { numeric: true });

const getPrediction = (slide) => slide.predictions[target.value] ?? {};
const hasPredictionField = (name) => slides.some((slide) => name in getPrediction(slide));
// `getClassName` is called without a slide for the header cell.
const COLUMNS = {
  slide: { title: "Slide", getText: (slide) => slide.id },
  prediction: {
    title: slides.every((slide) => slide.isPatient) ? "Patient's prediction" : "Prediction",
    getText: (slide) => getPrediction(slide).label,
    getSortValue: (slide) => getPrediction(slide).sortValue,
  },
  confidence: {
    title: "Confidence",
    getText: (slide) => getPrediction(slide).confidence?.toFixed(1).concat("%"),
    getSortValue: (slide) => getPrediction(slide).confidence,
    getClassName: () => "number",
  },
  threshold: { title: "Threshold", prefix: "threshold: ", getText: (slide) => getPrediction(slide).threshold },
  truth: {
    title: "Truth",
    prefix: "truth: ",
    getText: (slide) => getPrediction(slide).trueLabel,
    getSortValue: (slide) => Number(getPrediction(slide).trueLabel),
    getClassName: (slide) => (slide && getPrediction(slide).isWrong ? "wrong" : ""),
  },
  flags: { title: "Flags", getText: (slide) => slide.flags.join(", "), getClassName: (slide) => (slide ? "flags" : "") },
  verdict: { title: "Review", getText: (slide) => slide.verdict },
  model: { title: "Model", getText: (slide) => models.length > 1 && slide.model },
};
let [visibleColumns, listedSlides] = [[], []];

function matchesFilters(slide) {
  const { group, confidence, isWrong } = getPrediction(slide);
  const flagOptions = slide.flags.length ? ["some", ...slide.flags] : ["none"];
  return (
    slide.id.toLowerCase().includes(search.value.trim().toLowerCase()) &&
    ["", group].includes(prediction.value) &&
    ["", ...flagOptions].includes(flag.value) &&
    ["", slide.verdict].includes(verdict.value) &&
    (!outcome.value || isWrong === (outcome.value === "wrong")) &&
    (!minConfidence.value || confidence >= Number(minConfidence.value)) &&
    (!maxConfidence.value || confidence <= Number(maxConfidence.value))
  );
}

// Slides without a value in the sorted column come last, in both orders. The slide `includedId`
// passes the filters, because a review may have changed whether it matches.
function filterAndSortSlides(includedId) {
  const { getText, getSortValue } = COLUMNS[urlState.get("sort")] ?? COLUMNS.slide;
  const sign = urlState.get("order") === "descending" ? -1 : 1;
  const matches = slides.filter((slide) => slide.id === includedId || matchesFilters(slide));
  const entries = matches.map((slide) => [slide, getSortValue?.(slide), getText(slide) || ""]);
  entries.sort((a, b) => !a[2] - !b[2] || sign * (a[1] - b[1] || compare(a[2], b[2])));
  return entries.map(([slide]) => slide);
}

const getSlideUrl = (slide) => `./${slide.link}${buildFragment({ at: "", step: "", slide: "" })}`;

// Append rows until the table has `rowCount` rows, or all of `listedSlides`.
function appendRows(rowCount) {
  for (const slide of listedSlides.slice(tableBody.rows.length, rowCount)) {
    const row = tableBody.appendChild(document.createElement("tr"));
    for (const name of visibleColumns) {
      const [cell, { getText, getClassName, prefix }] = [row.insertCell(), COLUMNS[name]];
      cell.textContent = getText(slide) || "";
      cell.className = getClassName?.(slide) ?? "";
      if (prefix) cell.dataset.prefix = prefix;
    }
    const link = Object.assign(document.createElement("a"), { href: getSlideUrl(slide) });
    link.onclick = () => updateUrlState({ at: slide.id });
    link.append(slide.id);
    row.cells[0].replaceChildren(link);
  }
  getElement("more").hidden = tableBody.rows.length === listedSlides.length;
}

function renderTable() {
  listedSlides = filterAndSortSlides();
  count.value = `${listedSlides.length} of ${slideCount} slides`;
  if (failureCount) count.value += `; ${failureCount} failed`;
  visibleColumns.forEach((name, index) => {
    const order = name === urlState.get("sort") ? urlState.get("order") : "none";
    headerRow.cells[index].setAttribute("aria-sort", order);
  });
  tableBody.replaceChildren();
  appendRows(ROW_BATCH_SIZE);
}

function createHeaderCell(name) {
  const [cell, button] = ["th", "button"].map((tag) => document.createElement(tag));
  cell.className = COLUMNS[name].getClassName?.() ?? "";
  cell.appendChild(button).append(COLUMNS[name].title);
  cell.onclick = () => {
    const isAscending = cell.getAttribute("aria-sort") === "ascending";
    updateUrlState({ sort: name, order: isAscending ? "descending" : "ascending" });
    renderTable();
  };
  return cell;
}

const createOptions = (texts) => texts.map((text) => new Option(text, text));

// Show only the columns and filters that apply to the selected target.
function updateColumnsAndFilters() {
  const groups = [...new Set(slides.map((slide) => getPrediction(slide).group))].filter(Boolean).sort(compare);
  prediction.replaceChildren(new Option("any", ""), ...createOptions(groups));
  getElement("by-target").hidden = targets.length < 2;
  getElement("by-prediction").hidden = !groups.length;
  getElement("by-confidence").hidden = !hasPredictionField("confidence");
  getElement("by-outcome").hidden = !hasPredictionField("isWrong");
  getElement("by-flag").hidden = !flags.length;
  getElement("by-verdict").hidden = !verdicts.length;
  visibleColumns = Object.keys(COLUMNS).filter((name) => slides.some(COLUMNS[name].getText));
  headerRow.replaceChildren(...visibleColumns.map(createHeaderCell));
}

function focusRow(index) {
  appendRows(index + ROW_BATCH_SIZE);
  tableBody.rows[index].setAttribute("aria-current", "true");
  tableBody.rows[index].querySelector("a").focus();
}

// Restore the state from the URL. With `slide`, redirect to that slide. With `step`, redirect to
// the slide that many rows after `at`.
function applyUrl() {
  urlState = readUrlState();
  const [requestedId, currentId] = [urlState.get("slide"), urlState.get("at")];
  const requestedSlide = slides.find((slide) => slide.id === requestedId);
  if (requestedSlide) return location.replace(getSlideUrl(requestedSlide));
  setStatus("unknown-slide", requestedId && `The address names the slide ${requestedId}, which is not in this list.`);
  target.value = targets.includes(urlState.get("target")) ? urlState.get("target") : targets[0];
  updateColumnsAndFilters();
  for (const filter of FILTERS) filter.value = urlState.get(filter.id) ?? "";
  const [step, sortedSlides] = [Number(urlState.get("step")), filterAndSortSlides(currentId)];
  const nextSlide = sortedSlides[sortedSlides.findIndex((slide) => slide.id === currentId) + step];
  if (step && nextSlide) return location.replace(getSlideUrl(nextSlide));
  getElement("end-of-list").hidden = !step;
  updateUrlState({ ...NO_POSITION, step: "" });
  renderTable();
  const index = listedSlides.findIndex((slide) => slide.id === currentId);
  if (index >= 0) focusRow(index);
}

form.oninput = (event) => {
  if (event.target === target) {
    updateColumnsAndFilters();
    for (const filter of [minConfidence, maxConfidence, outcome]) filter.value = "";
    updateUrlState({ target: target.value });
  }
  updateUrlState(Object.fromEntries(FILTERS.map((filter) => [filter.id, filter.value])));
  renderTable();
};
form.onsubmit = (event) => event.preventDefault();
getElement("more").onclick = () => appendRows(tableBody.rows.length + ROW_BATCH_SIZE);
new IntersectionObserver(([entry]) => entry.isIntersecting && entry.target.click()).observe(getElement("more"));
onbeforeprint = () => appendRows(listedSlides.length);
target.append(...createOptions(targets));
flag.append(...createOptions(flags));
verdict.append(...createOptions(verdicts));
onhashchange = applyUrl;
applyUrl();
