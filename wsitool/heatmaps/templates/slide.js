// The entry point of a slide page. Controls write to the URL fragment, and the page follows it.
const SAVE_POSITION_DELAY_MS = 150; // browsers limit the rate of history updates
const view = new SlideView(getElement("viewer"), getElement("minimap"), handleDraw);
const [stepper, readout] = [new RegionStepper(view), new TileReadout(view)];
const [mapCheckbox, opacitySlider] = ["show-map", "opacity"].map(getElement);
const [outlinesCheckbox, annotationsCheckbox] = ["show-outlines", "show-annotations"].map(getElement);
const mapRequests = new Map(); // by map index; a loaded map remembers which tiles have been seen
let [requestedMapIndex, savePositionTimeoutId] = [null, null];

function showLoadError(error) {
  setStatus("load-error", `A request failed: ${error.message}`);
}

// Warn about tiles in the view that failed or are damaged, or that a static page does not embed.
function updateTileWarnings(drawnTiles) {
  const { tileCache } = view;
  const failure = tileCache.requestedTiles.map(({ name }) => tileCache.failures.get(name)).find(Boolean);
  const level = tileCache.findFinestLevel(view.x, view.y);
  const resolution = `${(metadata.mpp * 2 ** level).toPrecision(2)} µm per pixel`;
  const warnings = [
    failure && `Part of the slide could not be loaded: ${failure.error.message}`,
    drawnTiles.some((tile) => tile.isDamaged) && metadata.damageNote,
    level > 0 && view.zoom * 2 ** level > 1.5 && `This page holds only ${resolution} here; wsitool view shows the full resolution.`,
  ];
  setStatus("load-warning", warnings.filter(Boolean).join("\n"));
}

// By convention, an objective of 20× corresponds to 0.5 µm per pixel.
function formatMagnification() {
  const [value, unit] = metadata.mpp ? [(10 * view.zoom) / metadata.mpp, "×"] : [100 * view.zoom, "%"];
  return `${Number(value.toPrecision(2))}${unit}`;
}

function savePosition() {
  const [x, y, zoom] = view.isFitted ? [] : [view.x.toFixed(), view.y.toFixed(), view.zoom.toPrecision(4)];
  if (buildFragment({ x, y, zoom }) !== buildFragment({})) updateUrlState({ x, y, zoom });
}

function handleDraw(drawnTiles) {
  updateTileWarnings(drawnTiles);
  if (view.screenState) return; // the print layout
  if (view.isStepping && (view.isFitted || view.zoom < RegionStepper.ZOOM / 4)) saveSettings({ stepping: "" });
  stepper.recordView(drawnTiles);
  stepper.showProgress();
  readout.update();
  setStatus("magnification", formatMagnification());
  clearTimeout(savePositionTimeoutId);
  savePositionTimeoutId = setTimeout(savePosition, SAVE_POSITION_DELAY_MS);
}

async function showMap(mapIndex) {
  if (requestedMapIndex === mapIndex) return;
  requestedMapIndex = mapIndex;
  updateMapMenus(metadata.maps[mapIndex]);
  if (!mapRequests.has(mapIndex)) mapRequests.set(mapIndex, loadMap(mapIndex));
  const map = await mapRequests.get(mapIndex).catch(showLoadError);
  if (!map) mapRequests.delete(mapIndex);
  if (!map || requestedMapIndex !== mapIndex) return;
  view.map = map;
  stepper.reset();
  updateMapPanel(map);
  applySettings();
}

// Set the controls and the view from the URL. While stepping, the map's colors would hide the
// nuclei, so they are off unless `stepping` is "overlay".
function applySettings() {
  const overlay = urlState.get("overlay") ?? (view.map?.isBenign ? "off" : "on");
  view.isStepping = urlState.has("stepping");
  if (!view.isStepping) stepper.reset();
  mapCheckbox.checked = view.isStepping ? urlState.get("stepping") === "overlay" : overlay === "on";
  opacitySlider.value = urlState.get("opacity") ?? opacitySlider.defaultValue;
  view.areOutlinesVisible = outlinesCheckbox.checked = !urlState.has("plain");
  view.areAnnotationsVisible = annotationsCheckbox.checked = urlState.get("annotations") !== "off";
  if (metadata.maps.length) showMap(findMapIndex(urlState.get("map"), urlState.get("scale")));
  view.requestRedraw();
}

// Store display settings in the URL and in the navigation links, so that the next slide uses them.
function saveSettings(settings) {
  updateUrlState(settings);
  updateNavigationLinks(metadata.id);
  applySettings();
}

function saveMapVisibility(isVisible, otherSettings = {}) {
  // "on" also shows the maps of slides that are predicted benign, so only such a slide sets it.
  const overlay = isVisible ? metadata.maps.some((map) => map.isBenign) && "on" : "off";
  const setting = view.isStepping ? { stepping: isVisible ? "overlay" : "outline" } : { overlay };
  saveSettings({ ...otherSettings, ...setting });
}

function stepThroughRegions(direction) {
  if (!view.map) return;
  stepper.step(direction);
  if (!view.isStepping && view.map.hotRegions.tiles.length) saveSettings({ stepping: "outline" });
}

function applyUrl() {
  if (!followUrl(metadata.id)) return;
  const [x, y, zoom] = ["x", "y", "zoom"].map((name) => Number.parseFloat(urlState.get(name)));
  if (Number.isFinite(x + y)) view.setCenter(x, y, zoom > 0 ? zoom : RegionStepper.ZOOM);
  else view.fitSlide();
  const [firstMap] = metadata.maps;
  saveSettings(firstMap && !urlState.has("map") ? { map: firstMap.name } : {});
}

getElement("zoom-in").onclick = () => view.zoomBy(2);
getElement("zoom-out").onclick = () => view.zoomBy(1 / 2);
getElement("fit").onclick = () => view.fitSlide();
getElement("full-resolution").onclick = () => view.setCenter(view.x, view.y, 1);
getElement("previous-region").onclick = () => stepThroughRegions(-1);
getElement("region").onclick = () => stepThroughRegions(1);
mapCheckbox.oninput = () => saveMapVisibility(mapCheckbox.checked);
outlinesCheckbox.oninput = () => saveSettings({ plain: !outlinesCheckbox.checked });
annotationsCheckbox.oninput = () => saveSettings({ annotations: !annotationsCheckbox.checked && "off" });
opacitySlider.onchange = () => saveMapVisibility(true, { opacity: opacitySlider.value });
opacitySlider.oninput = () => {
  mapCheckbox.checked = true;
  view.requestRedraw();
};
if (metadata.maps.length) {
  getElement("map").oninput = getElement("scale").oninput = () =>
    saveMapVisibility(true, { map: getElement("map").value, scale: getElement("scale").value });
}
onbeforeprint = () => {
  setStatus("print-date", `Printed on ${new Date().toLocaleDateString("en-GB", { dateStyle: "long" })}.`);
  view.enterPrintLayout();
};
onafterprint = () => view.exitPrintLayout();
onhashchange = applyUrl;
if (!embeddedResources) onpagehide = () => fetch("close", { method: "POST", keepalive: true }).catch(() => {});
addPointerHandlers(view, readout);
addArrowKeyHandlers(view);
applyUrl();
fetchJson(getResourceUrl("outlines")).then((outlines) => Object.assign(view, { outlines }).requestRedraw(), showLoadError);
