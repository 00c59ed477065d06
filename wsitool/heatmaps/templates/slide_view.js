// The slide canvas: its pan and zoom state, coordinate transforms and drawing.
class SlideView {
  static MAX_ZOOM = 4; // screen pixels per slide pixel
  static MAX_UPSAMPLING = Math.SQRT2; // above this factor, the next finer level is loaded
  static REDRAW_TIMEOUT_MS = 250; // after this delay, draw even if some tiles are still loading
  static MINIMAP_SIZE = 400; // pixels
  static PRINT_SIZE = 720; // CSS pixels; this square fits on A4 in portrait and in landscape
  x = 0; // the center of the view, in level-0 pixels
  y = 0;
  zoom = 1;
  isFitted = true;
  map = null;
  outlines = null;
  level = 0; // of the Deep Zoom tiles that suit `zoom`
  isStepping = false;
  areOutlinesVisible = true;
  areAnnotationsVisible = true;
  tileCache = new TileCache(() => this.handleTileLoad());

  constructor(canvas, minimap, ondraw) {
    Object.assign(this, { canvas, minimap, ondraw });
    this.setMinimapBox(metadata.bounds);
    this.resizeToElement();
    new ResizeObserver(() => {
      if (this.screenState) return;
      this.resizeToElement();
      this.draw();
    }).observe(canvas);
  }

  // Set the part of the slide that the minimap shows.
  setMinimapBox(box) {
    const scale = SlideView.MINIMAP_SIZE / Math.max(...box.slice(2));
    [this.minimap.width, this.minimap.height] = box.slice(2).map((length) => Math.round(length * scale) || 1);
    this.minimapBox = box;
  }

  resizeToElement() {
    const { width, height } = this.canvas.getBoundingClientRect();
    this.resizeCanvas(width, height, Math.min(devicePixelRatio, 2));
  }

  resizeCanvas(width, height, pixelRatio) {
    Object.assign(this, { width, height, pixelRatio });
    [this.canvas.width, this.canvas.height] = [width, height].map((length) => Math.round(length * pixelRatio));
    if (this.isFitted) this.fitSlide();
  }

  // Print the whole slide if the view is fitted to it, and otherwise the view's central square.
  enterPrintLayout() {
    const { width, height, pixelRatio, zoom } = this;
    this.screenState ??= { width, height, pixelRatio, zoom };
    this.zoom *= SlideView.PRINT_SIZE / Math.min(width, height);
    this.resizeCanvas(SlideView.PRINT_SIZE, SlideView.PRINT_SIZE, 2);
    this.draw();
  }

  exitPrintLayout() {
    const { width, height, pixelRatio, zoom } = this.screenState ?? this;
    Object.assign(this, { zoom, screenState: null });
    this.resizeCanvas(width, height, pixelRatio);
    this.draw();
  }

  toScreenPoint(x, y) {
    return [(x - this.x) * this.zoom + this.width / 2, (y - this.y) * this.zoom + this.height / 2];
  }

  toSlidePoint(x, y) {
    return [this.x + (x - this.width / 2) / this.zoom, this.y + (y - this.height / 2) / this.zoom];
  }

  toScreenBox([x, y, width, height]) {
    return [...this.toScreenPoint(x, y), width * this.zoom, height * this.zoom];
  }

  // Round the edges to device pixels, which prevents seams between adjacent tiles.
  toSnappedScreenBox([x, y, width, height]) {
    const edges = [...this.toScreenPoint(x, y), ...this.toScreenPoint(x + width, y + height)];
    const [left, top, right, bottom] = edges.map((edge) => Math.round(edge * this.pixelRatio));
    return [left, top, right - left, bottom - top].map((value) => value / this.pixelRatio);
  }

  get visibleBox() {
    return [...this.toSlidePoint(0, 0), this.width / this.zoom, this.height / this.zoom];
  }

  // The largest box on the canvas that no message, scale bar or minimap covers, in CSS pixels.
  get clearBox() {
    const { width, height, minimap } = this;
    const messages = getElement("status-messages");
    const top = messages.offsetTop + messages.offsetHeight;
    const besideMinimap = fromEdges([0, top, minimap.offsetLeft, height - SCALE_BAR_CLEARANCE]);
    const aboveMinimap = fromEdges([0, top, width, Math.min(minimap.offsetTop, height - SCALE_BAR_CLEARANCE)]);
    return besideMinimap[2] * besideMinimap[3] > aboveMinimap[2] * aboveMinimap[3] ? besideMinimap : aboveMinimap;
  }

  get isMapVisible() {
    return Boolean(this.map) && getElement("show-map").checked;
  }

  get mapOpacity() {
    return this.isMapVisible ? Number(getElement("opacity").value) : 0;
  }

  computeZoomToFit([, , width, height]) {
    return Math.min(this.width / width, this.height / height);
  }

  clampZoom(zoom) {
    const minZoom = Math.min(1, this.computeZoomToFit(metadata.bounds) / 2);
    return Math.max(minZoom, Math.min(zoom, SlideView.MAX_ZOOM));
  }

  setCenter(x, y, zoom = this.zoom) {
    const [left, top, width, height] = metadata.bounds;
    this.x = Math.max(left, Math.min(x, left + width));
    this.y = Math.max(top, Math.min(y, top + height));
    this.zoom = this.clampZoom(zoom);
    this.isFitted = false;
    this.requestRedraw();
  }

  fitBox(box) {
    this.setCenter(box[0] + box[2] / 2, box[1] + box[3] / 2, this.computeZoomToFit(box));
  }

  fitSlide() {
    this.fitBox(metadata.initialBox);
    this.isFitted = true;
  }

  // Zoom by `factor`, and pan so that the content at the screen point `from` moves to `to`.
  panAndZoom(from, to, factor = 1) {
    const [[x, y], zoom] = [this.toSlidePoint(...from), this.clampZoom(this.zoom * factor)];
    this.setCenter(x - (to[0] - this.width / 2) / zoom, y - (to[1] - this.height / 2) / zoom, zoom);
  }

  zoomBy(factor) {
    this.setCenter(this.x, this.y, this.zoom * factor);
  }

  // Redraws are batched: without a GPU, redrawing after every tile takes as long as loading the tiles.
  handleTileLoad() {
    if (this.tileCache.isComplete) this.requestRedraw();
    else this.timeoutId ??= setTimeout(() => this.requestRedraw(), SlideView.REDRAW_TIMEOUT_MS);
  }

  requestRedraw() {
    clearTimeout(this.timeoutId);
    this.timeoutId = null;
    this.canvas.ariaBusy = "true";
    this.frameId ??= requestAnimationFrame(() => {
      this.frameId = null;
      this.draw();
    });
  }

  draw() {
    const [context, { pixelRatio }] = [this.canvas.getContext("2d"), this];
    context.reset();
    context.scale(pixelRatio, pixelRatio);
    context.save();
    context.rect(...this.toSnappedScreenBox(metadata.bounds));
    context.clip();
    const idealLevel = Math.floor(Math.log2(SlideView.MAX_UPSAMPLING / (this.zoom * pixelRatio)));
    this.level = Math.max(0, Math.min(idealLevel, metadata.maxLevel));
    const tiles = this.tileCache.requestTiles(this.visibleBox, this.level);
    for (const tile of tiles) context.drawImage(tile.image, ...this.toSnappedScreenBox(getImageBox(tile)));
    if (this.isMapVisible) {
      context.globalAlpha = Math.min(1, this.mapOpacity * (this.map.isBenign ? 2 : 1));
      context.imageSmoothingEnabled = false;
      context.drawImage(this.map.layer, ...this.toScreenBox(this.map.box));
    }
    context.restore();
    drawOverlays(context, this);
    this.canvas.ariaBusy = String(!this.tileCache.isComplete);
    this.ondraw(tiles);
    this.drawMinimap();
  }

  drawMinimap() {
    const [context, [left, top, boxWidth]] = [this.minimap.getContext("2d"), this.minimapBox];
    const scale = this.minimap.width / boxWidth;
    const toMinimapBox = ([x, y, width, height]) => [x - left, y - top, width, height].map((value) => value * scale);
    context.reset();
    const minLevel = Math.min(Math.log2((this.isStepping ? 0.1 : 0.5) / scale), metadata.maxLevel);
    const coarseTiles = [...this.tileCache.loadedTiles.values()].filter(({ level }) => level >= minLevel);
    for (const tile of coarseTiles.sort((a, b) => b.level - a.level)) {
      context.drawImage(tile.image, ...toMinimapBox(getImageBox(tile)));
    }
    context.globalAlpha = 0.5;
    if (this.isMapVisible) context.drawImage(this.map.layer, ...toMinimapBox(this.map.box));
    Object.assign(context, { globalAlpha: 1, strokeStyle: "#d00", lineWidth: 4 });
    if (this.map && (this.isStepping || this.map.hotRegions.seenCount)) drawSeenTiles(context, this, toMinimapBox);
    context.strokeRect(...toMinimapBox(this.visibleBox));
    const isWholeSlide = this.zoom <= 1.05 * this.computeZoomToFit(metadata.initialBox);
    this.minimap.style.visibility = isWholeSlide && !this.isStepping ? "hidden" : ""; // keeps its size, for `clearBox`
  }
}

// Return the level-0 box of a tile's image. At the slide's edge it is smaller than `tile.box`.
function getImageBox({ box: [x, y], level, image }) {
  return [x, y, image.width * 2 ** level, image.height * 2 ** level];
}
