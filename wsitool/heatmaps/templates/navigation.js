// The links between slides, and the keyboard shortcuts that elements declare in `data-keys`.

// Only the list page has the slide order, so Previous and Next link to that page, which redirects.
function updateNavigationLinks(slideId) {
  for (const [id, step] of [["list", 0], ["previous", -1], ["next", 1]]) {
    getElement(id).hash = buildFragment({ ...NO_POSITION, at: slideId, step });
  }
}

// Read the URL fragment. If it names another slide, go there through the list and return false.
function followUrl(slideId) {
  urlState = readUrlState();
  if ((urlState.get("slide") ?? slideId) !== slideId) {
    location.replace(new URL(buildFragment({}), getElement("list").href));
    return false;
  }
  updateUrlState({ slide: slideId });
  updateNavigationLinks(slideId);
  return true;
}

const isTextField = (element) => element.matches("textarea, [type=text]");
const hasBrowserModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;

addEventListener("keydown", (event) => {
  if (hasBrowserModifier(event) || event.isComposing) return;
  if (isTextField(event.target)) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target.matches("input"))) event.target.blur();
    return;
  }
  const findElement = (key) => document.querySelector(`[data-keys~="${CSS.escape(key)}"]`);
  const key = event.key?.toLowerCase() ?? ""; // choosing from a datalist sends an event without a key
  const element = (event.shiftKey && findElement(`shift+${key}`)) || findElement(key);
  if (!element) return;
  event.preventDefault();
  if (isTextField(element)) element.focus();
  else element.click();
});
