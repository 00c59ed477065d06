// Resource loading. A static page embeds its resources as data URIs; the viewer serves them.
const metadata = JSON.parse(getElement("metadata").textContent);
const embeddedResources = JSON.parse(getElement("resources").textContent);
const hasResource = (name) => !embeddedResources || name in embeddedResources;
const getResourceUrl = (name) => (embeddedResources ? embeddedResources[name] : name);

async function fetchImage(name) {
  const { blob, mediaType } = await fetchWithRetry(getResourceUrl(name));
  return { image: await createImageBitmap(blob), isDamaged: mediaType.includes("damaged") };
}

// Show the resource `name` in an <img>. After a failure, load it again once the server responds.
function loadImageElement(element, name) {
  const url = getResourceUrl(name);
  element.onerror = () => fetchImage(name).then(() => (element.src = url), showLoadError);
  element.src = url;
}

function createTile(level, column, row) {
  const [[x, y], footprint] = [metadata.bounds, metadata.tileSize * 2 ** level];
  const box = [x + column * footprint, y + row * footprint, footprint, footprint];
  return { name: `tile/${level}/${column}/${row}`, level, box };
}

function listTilesInBox([x, y, width, height], level) {
  const [left, top, slideWidth, slideHeight] = metadata.bounds;
  const footprint = metadata.tileSize * 2 ** level;
  const right = Math.min(x + width - left, slideWidth);
  const bottom = Math.min(y + height - top, slideHeight);
  const firstColumn = Math.max(0, Math.floor((x - left) / footprint));
  const tiles = [];
  for (let row = Math.max(0, Math.floor((y - top) / footprint)); row * footprint < bottom; row++) {
    for (let column = firstColumn; column * footprint < right; column++) {
      tiles.push(createTile(level, column, row));
    }
  }
  return tiles;
}

// Loads the most recently requested Deep Zoom tiles, and evicts the oldest ones.
class TileCache {
  static MAX_CONCURRENT_REQUESTS = 6;
  static MAX_PIXELS = 100e6;
  static FAILURE_EXPIRY_MS = 5000; // after this time, the next redraw requests a failed tile again
  loadedTiles = new Map();
  failures = new Map(); // by tile name: the server's `error`, and its `time`
  pendingNames = new Set();
  requestedTiles = [];
  embeddedTiles = Object.keys(embeddedResources ?? {})
    .filter((name) => name.startsWith("tile/"))
    .map((name) => createTile(...name.split("/").slice(1).map(Number)));
  overviewTile = createTile(metadata.maxLevel, 0, 0);

  constructor(onchange) {
    this.onchange = onchange;
  }

  get isComplete() {
    return this.requestedTiles.every(({ name }) => this.loadedTiles.has(name) || this.failures.has(name));
  }

  // Request the tiles of `box` at `level`, center first. Return the loaded tiles to draw, coarsest
  // first, with tiles of other levels as fallbacks for missing ones.
  requestTiles(box, level) {
    if (!metadata.hasPixels) return [];
    const tiles = listTilesInBox(box, level);
    const isFallbackFor = (gaps) => (tile) =>
      isIntersecting(tile.box, box) && gaps.some((gap) => isIntersecting(tile.box, gap.box));
    const getCenterDistance = ({ box: [x, y, size] }) =>
      Math.hypot(2 * (x - box[0]) + size - box[2], 2 * (y - box[1]) + size - box[3]);
    const unavailableTiles = tiles.filter((tile) => !hasResource(tile.name));
    this.requestedTiles = [
      this.overviewTile,
      ...tiles.filter((tile) => hasResource(tile.name)).sort((a, b) => getCenterDistance(a) - getCenterDistance(b)),
      ...this.embeddedTiles.filter(isFallbackFor(unavailableTiles)),
    ];
    this.loadRequestedTiles();
    const gaps = tiles.filter((tile) => !this.loadedTiles.has(tile.name));
    const fallbackTiles = [...this.loadedTiles.values()].filter(
      (tile) => tile.level !== level && (embeddedResources || tile.level > level - 2) && isFallbackFor(gaps)(tile),
    );
    const loadedTiles = tiles.map((tile) => this.loadedTiles.get(tile.name)).filter(Boolean);
    return [...fallbackTiles.sort((a, b) => b.level - a.level), ...loadedTiles];
  }

  // Return the finest level that a static page embeds at the level-0 point (x, y), or null.
  findFinestLevel(x, y) {
    const tiles = this.embeddedTiles.filter((tile) => isIntersecting(tile.box, [x, y, 1, 1]));
    return tiles.length ? Math.min(...tiles.map((tile) => tile.level)) : null;
  }

  loadRequestedTiles() {
    for (const tile of this.requestedTiles) {
      const { name } = tile;
      if (this.pendingNames.size >= TileCache.MAX_CONCURRENT_REQUESTS) return;
      if (Date.now() - this.failures.get(name)?.time > TileCache.FAILURE_EXPIRY_MS) this.failures.delete(name);
      if ([this.loadedTiles, this.pendingNames, this.failures].some((names) => names.has(name))) continue;
      this.pendingNames.add(name);
      fetchImage(name)
        .then((content) => this.storeTile({ ...tile, ...content }))
        .catch((error) => this.failures.set(name, { error, time: Date.now() }))
        .finally(() => {
          this.pendingNames.delete(name);
          this.loadRequestedTiles();
          this.onchange();
        });
    }
  }

  storeTile(tile) {
    this.loadedTiles.set(tile.name, tile);
    for (const [name, { image }] of this.loadedTiles) {
      if (this.loadedTiles.size * metadata.tileSize ** 2 <= TileCache.MAX_PIXELS) return;
      if (this.requestedTiles.some((requestedTile) => requestedTile.name === name)) continue;
      this.loadedTiles.delete(name);
      image.close();
    }
  }
}

async function loadMap(mapIndex) {
  const name = `map/${mapIndex}`;
  const requests = [fetchJson(getResourceUrl(name)), fetchImage(`${name}/layer`), fetchImage(`${name}/mask`)];
  const [map, { image: layer }, { image: mask }] = await Promise.all(requests);
  const context = new OffscreenCanvas(mask.width, mask.height).getContext("2d");
  context.drawImage(mask, 0, 0);
  const { data } = context.getImageData(0, 0, mask.width, mask.height);
  const isAboveThreshold = (x, y) => {
    const column = Math.floor(((x - map.box[0]) / map.box[2]) * mask.width);
    const row = Math.floor(((y - map.box[1]) / map.box[3]) * mask.height);
    return column >= 0 && column < mask.width && data[4 * (row * mask.width + column)] > 0;
  };
  const hotRegions = new HotRegions(map.regions, map.tileSize, `seen ${location.pathname} ${name}`);
  return { ...map, name, layer, isAboveThreshold, hotRegions };
}
