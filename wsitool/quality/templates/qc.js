// Sorting and filtering of the slide cards. The form's state is stored in the URL fragment.
"use strict";
const [form, cardGrid] = ["form", "main"].map((tag) => document.querySelector(tag));
const { search, key, reverse, show, count } = form.elements;
const cards = [...cardGrid.children];
const { compare } = new Intl.Collator("en", { numeric: true });

// Names sort in ascending order and numbers in descending order. Missing values come last.
function compareCards(first, second) {
  const [left, right] = [first, second].map((card) => card.dataset[key.value]);
  if (!left || !right) return !left - !right;
  const isText = ["slide_id", "scanner"].includes(key.value);
  const order = isText ? compare(left, right) : right - left;
  return reverse.checked ? -order : order;
}

function getSearchText(card) {
  const elements = [...card.querySelectorAll("h2, .concern")];
  return elements.map(({ textContent, dataset }) => `${textContent} ${dataset.keywords ?? ""}`).join(" ").toLowerCase();
}

function filterCards() {
  const query = search.value.trim().toLowerCase();
  const selector = { all: "h2", concern: ".concern", serious: ".warning" }[show.value];
  for (const card of cards) card.hidden = !(card.querySelector(selector) && getSearchText(card).includes(query));
  count.value = `${cards.filter((card) => !card.hidden).length} of ${cards.length} slides`;
}

function sortCards() {
  for (const card of cards.toSorted(compareCards)) cardGrid.append(card);
}

function restoreState() {
  const state = new URLSearchParams(location.hash.slice(1));
  search.value = state.get("search") ?? "";
  reverse.checked = state.has("reverse");
  for (const select of [key, show]) {
    select.selectedIndex = Math.max(0, [...select.options].findIndex(({ value }) => value === state.get(select.name)));
  }
  sortCards();
  filterCards();
}

form.oninput = ({ target }) => {
  if (target === key || target === reverse) sortCards();
  else filterCards();
  history.replaceState(null, "", `#${new URLSearchParams(new FormData(form))}`);
};
form.onsubmit = (event) => event.preventDefault();
window.onhashchange = restoreState;
restoreState();
