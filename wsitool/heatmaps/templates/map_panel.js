// The side panel's menus, legend and thumbnails of the current map.
function createThumbnail(map, [x, y], rank) {
  const [button, image] = [document.createElement("button"), new Image()];
  image.alt = "Tile";
  loadImageElement(image, `${map.name}/top/${rank}`);
  button.title = `Go to x ${x}, y ${y}`;
  button.append(image, rank + 1);
  button.onclick = () => view.fitBox([x - map.tileSize / 4, y - map.tileSize / 4, 1.5 * map.tileSize, 1.5 * map.tileSize]);
  return button;
}

function createLegendEntry({ color, caption }) {
  const item = document.createElement("li");
  [item.textContent, item.style.borderLeftColor] = [caption, `rgb(${color})`];
  return item;
}

function setSelectOptions(id, texts, selectedText) {
  const select = getElement(id);
  select.replaceChildren(...[...new Set(texts)].map((text) => new Option(text, text)));
  Object.assign(select, { value: selectedText, hidden: select.length < 2 });
}

function updateMapMenus({ name, scale }) {
  setSelectOptions("map", metadata.maps.map((entry) => entry.name), name);
  setSelectOptions("scale", metadata.maps.filter((entry) => entry.name === name).map((entry) => entry.scale), scale);
}

function updateMapPanel(map) {
  [getElement("low").textContent, getElement("high").textContent] = map.colorbarLabels;
  loadImageElement(getElement("colorbar"), `${map.name}/colorbar`);
  getElement("colorbar").hidden = document.querySelector(".colorbar-labels").hidden = map.classes.length > 0;
  getElement("classes").replaceChildren(...map.classes.map(createLegendEntry));
  getElement("legend").textContent = `${map.legend}. ${map.notes.join(" ")}`;
  const thumbnails = metadata.hasPixels ? map.topTiles.map((corner, rank) => createThumbnail(map, corner, rank)) : [];
  document.querySelector(".tiles").replaceChildren(...thumbnails);
}

// Return the index of the map with `name` and `scale`, or else of the first with `name`, or else 0.
function findMapIndex(name, scale) {
  const matches = metadata.maps.filter((entry) => entry.name === name);
  return Math.max(0, metadata.maps.indexOf(matches.find((entry) => entry.scale === scale) ?? matches[0]));
}
