// The list's order and filters and a slide's view are stored in the URL fragment, the only storage
// that all browsers support for file: URLs. The Back button restores them, and links forward them.
const getElement = (id) => document.getElementById(id);
const readUrlState = () => new URLSearchParams(location.hash.slice(1));
// Clears the keys that describe a position on one slide.
const NO_POSITION = { slide: "", x: "", y: "", zoom: "", stepping: "" };
let urlState = readUrlState();

// Return the URL fragment with `updates` applied. A falsy value removes its key.
function buildFragment(updates) {
  const parameters = new URLSearchParams(urlState);
  for (const [name, value] of Object.entries(updates)) {
    if (value) parameters.set(name, value);
    else parameters.delete(name);
  }
  return `#${parameters}`;
}

function updateUrlState(updates) {
  const fragment = buildFragment(updates);
  urlState = new URLSearchParams(fragment.slice(1));
  history.replaceState(null, "", fragment);
}

// Show `text` in the element `id`, or hide the element if `text` is falsy.
function setStatus(id, text) {
  const element = getElement(id);
  element.hidden = !text;
  if (text && element.textContent !== text) element.textContent = text;
}
