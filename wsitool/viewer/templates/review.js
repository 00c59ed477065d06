// The review form. Each edit is sent with the value that it replaces, so that the server detects
// an edit from another tab instead of overwriting it.
const [VERDICT_COLUMN, NOTE_COLUMN] = ["review_verdict", "review_note"];
const review = JSON.parse(getElement("review-form").textContent);
const reviewForm = getElement("review");
const verdictRadios = [...reviewForm.querySelectorAll("[type=radio]")];
const textFields = new Map([...reviewForm.querySelectorAll("[data-column]")].map((field) => [field.dataset.column, field]));
const predictedClasses = review.classes[review.predictedColumn] ?? [];
const [savedValues, unsavedColumns] = [new Map(), new Set()];
let lastSynchronization = Promise.resolve();
let originalLabel = ""; // of the predicted column, before the review

function getFieldValue(column) {
  const field = column === VERDICT_COLUMN ? verdictRadios.find((radio) => radio.checked) : textFields.get(column);
  return field?.value.trim() ?? "";
}

function setFieldValue(column, value) {
  if (column === VERDICT_COLUMN) for (const radio of verdictRadios) radio.checked = radio.value === value;
  else if (getFieldValue(column) !== value) textFields.get(column).value = value;
}

function editField(column, value) {
  if (getFieldValue(column) === value) return;
  setFieldValue(column, value);
  unsavedColumns.add(column);
}

// Return the label that follows from `verdict`. A label that an earlier verdict may have set gives
// way to the original one. A label that is not a class, such as a Gleason score, is kept.
function deriveLabel(verdict, label) {
  if (label && !predictedClasses.includes(label)) return label;
  if (verdict === "agree") return review.prediction;
  const otherClasses = predictedClasses.filter((name) => name !== review.prediction);
  const isDifferent = (value) => value && value !== review.prediction;
  if (verdict !== "disagree") return isDifferent(label) && otherClasses.length > 1 ? label : originalLabel;
  return [label, originalLabel].find(isDifferent) ?? (otherClasses.length === 1 ? otherClasses[0] : "");
}

function updateLabelFromVerdict() {
  if (!predictedClasses.length) return;
  const column = review.predictedColumn;
  editField(column, deriveLabel(getFieldValue(VERDICT_COLUMN), getFieldValue(column)));
}

// Replace a label that differs from one of the column's classes only in case.
function normalizeLabel(column) {
  const [label, classes] = [getFieldValue(column), review.classes[column]];
  if (classes.includes(label)) return;
  editField(column, classes.find((name) => name.toLowerCase() === label.toLowerCase()) ?? label);
}

function updateVerdictFromLabel() {
  const label = getFieldValue(review.predictedColumn);
  if (!predictedClasses.includes(label) || getFieldValue(VERDICT_COLUMN) === "unsure") return;
  editField(VERDICT_COLUMN, label === review.prediction ? "agree" : "disagree");
}

function showLabelNotes(values) {
  const [notes, warnings] = [[], []];
  for (const [column, classes] of Object.entries(review.classes)) {
    const [label, earlierLabel] = [values[column], values[column + review.originalSuffix]];
    if (label === earlierLabel) continue;
    notes.push(`Before the review: ${earlierLabel || "no label"}.`);
    if (!label) warnings.push(`There is no ${column} now. Press C to enter one.`);
    else if (classes.length && !classes.includes(label)) warnings.push(`“${label}” is none of the model's classes (${classes.join(", ")}).`);
  }
  setStatus("label-notes", notes.join(" "));
  setStatus("label-warning", warnings.join(" "));
}

// Join two tabs' notes. For a verdict or a label, keep the saved value and report the rejected one.
// Return whether any edit was rejected.
function resolveConflict(edits, values) {
  const conflicts = Object.entries(edits).filter(([column, edit]) => ![edit.old, edit.new].includes(values[column]));
  if (conflicts.some(([column]) => column === NOTE_COLUMN)) {
    const [baseNote, otherNote, note] = [savedValues.get(NOTE_COLUMN), values[NOTE_COLUMN], getFieldValue(NOTE_COLUMN)];
    const isExtension = note.startsWith(baseNote) && otherNote.startsWith(baseNote);
    setFieldValue(NOTE_COLUMN, `${otherNote}\n${isExtension ? note.slice(baseNote.length).trim() : note}`);
    savedValues.set(NOTE_COLUMN, otherNote);
  }
  if (conflicts.every(([column]) => column === NOTE_COLUMN)) return false;
  const columns = [...unsavedColumns].filter((column) => column !== NOTE_COLUMN);
  const entry = columns.map((column) => getFieldValue(column) || "none").join(", ");
  setStatus("review-warning", `This slide was changed elsewhere, as shown below. Your entry (${entry}) was not saved; enter it again to replace that.`);
  for (const column of columns) unsavedColumns.delete(column);
  return true;
}

// Send the unsaved edits, if any, and show the table's values. Return whether no edit was rejected.
async function exchangeValues() {
  const edits = Object.fromEntries([...unsavedColumns].map((column) => [column, { old: savedValues.get(column), new: getFieldValue(column) }]));
  const options = unsavedColumns.size ? { method: "POST", body: JSON.stringify(edits) } : {};
  const { isConflict, values } = await fetchJson("review", options);
  const isRejected = isConflict && resolveConflict(edits, values);
  for (const [column, edit] of isConflict ? [] : Object.entries(edits)) {
    savedValues.set(column, values[column]);
    if (getFieldValue(column) === edit.new) unsavedColumns.delete(column);
  }
  for (const column of [VERDICT_COLUMN, ...textFields.keys()].filter((name) => !unsavedColumns.has(name))) {
    savedValues.set(column, values[column]);
    setFieldValue(column, values[column]);
  }
  originalLabel = values[review.predictedColumn + review.originalSuffix];
  showLabelNotes(values);
  reviewForm.querySelector("fieldset").disabled = false;
  return isConflict && unsavedColumns.size ? (await exchangeValues()) && !isRejected : !isRejected;
}

// Queue an exchange with the server. The promise gives whether every edit has been saved.
function synchronizeReview() {
  if (unsavedColumns.size) setStatus("review-status", "Saving…");
  return (lastSynchronization = lastSynchronization.then(exchangeValues).then(
    (isAccepted) => {
      const hasValues = savedValues.get(VERDICT_COLUMN) || savedValues.get(NOTE_COLUMN) || reviewForm.dataset.isEdited;
      if (!unsavedColumns.size) setStatus("review-status", hasValues ? `Saved in ${review.fileName}.` : "Not reviewed.");
      return isAccepted;
    },
    (error) => {
      setStatus("review-status", "Not saved.");
      setStatus("review-warning", error.message);
      getElement("review-warning").scrollIntoView({ block: "nearest" });
      return false;
    },
  ));
}

// A label is saved when it is complete, and a verdict or a note after every input.
reviewForm.oninput = reviewForm.onchange = ({ type, target }) => {
  const column = target.dataset.column ?? VERDICT_COLUMN;
  const isLabel = Object.hasOwn(review.classes, column);
  if (type === "change" && !isLabel) return;
  unsavedColumns.add(column);
  if (type === "input" && isLabel) return setStatus("review-status", "Press Enter to save the label.");
  if (isLabel) normalizeLabel(column);
  if (column === VERDICT_COLUMN) updateLabelFromVerdict();
  if (column === review.predictedColumn) updateVerdictFromLabel();
  reviewForm.dataset.isEdited = "true";
  setStatus("review-warning", null);
  synchronizeReview();
};
reviewForm.onsubmit = (event) => event.preventDefault();
for (const [column, field] of textFields) if (column !== NOTE_COLUMN) field.onfocus = () => field.select();
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = async (event) => {
    if (!unsavedColumns.size) return;
    event.preventDefault();
    const pendingResults = [lastSynchronization, synchronizeReview()];
    if ((await Promise.all(pendingResults)).every(Boolean)) location.assign(link.href);
  };
}
onbeforeunload = (event) => {
  if (unsavedColumns.size) event.preventDefault();
};
onfocus = synchronizeReview;
synchronizeReview();
