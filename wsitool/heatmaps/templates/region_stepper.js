// Stepping through the hot regions, and recording the parts of them that have been on screen.
class RegionStepper {
  static ZOOM = Math.min(1, metadata.mpp / 0.5 || 1); // 20×, at which nuclei can be judged
  static MAX_UPSAMPLING = 1.5; // of a Deep Zoom tile at `ZOOM`; a coarser tile does not count
  static MAX_OPACITY = 0.5; // tissue under a more opaque map does not count
  static MARGIN = 8; // screen pixels between a planned screen and the edges of the clear box
  regionIndex = null; // of the screen that `step` showed last

  constructor(view) {
    this.view = view;
  }

  step(direction) {
    const [{ view }, { ZOOM, MARGIN }] = [this, RegionStepper];
    const { hotRegions } = view.map;
    this.regionIndex = 0;
    this.showProgress(); // the status line reduces the clear box
    if (!hotRegions.tiles.length) return;
    this.showRegionOnMinimap(); // so does the minimap, which is square while stepping
    const [left, top, width, height] = view.clearBox;
    const size = [width, height].map((length) => Math.floor(Math.max(length - 2 * MARGIN, MARGIN) / ZOOM));
    const { center: [x, y], regionIndex } = hotRegions.stepScreen(direction, size);
    const [offsetX, offsetY] = [view.width / 2 - left - width / 2, view.height / 2 - top - height / 2];
    view.setCenter(x + offsetX / ZOOM, y + offsetY / ZOOM, ZOOM);
    this.regionIndex = regionIndex;
    this.showRegionOnMinimap();
  }

  reset() {
    this.regionIndex = null;
    this.view.setMinimapBox(metadata.bounds);
  }

  // On a minimap of the whole slide, a region may be too small to show which tiles have been seen.
  showRegionOnMinimap() {
    const { view } = this;
    const [x, y, width, height] = view.map.hotRegions.regions[this.regionIndex].box;
    const size = Math.max(width, height) + (2 * Math.max(view.width, view.height)) / RegionStepper.ZOOM;
    view.setMinimapBox([x + (width - size) / 2, y + (height - size) / 2, size, size]);
  }

  // Mark the parts of the clear box in which `drawnTiles` resolve nuclei.
  recordView(drawnTiles) {
    const [{ view }, { ZOOM, MAX_UPSAMPLING, MAX_OPACITY }] = [this, RegionStepper];
    if (!view.map || view.screenState || view.zoom < 0.99 * ZOOM || view.mapOpacity > MAX_OPACITY) return;
    const [left, top, right, bottom] = toEdges(view.clearBox);
    const clearBox = fromEdges([...view.toSlidePoint(left, top), ...view.toSlidePoint(right, bottom)].map(Math.round));
    for (const tile of drawnTiles) {
      const box = intersectBoxes(tile.box, clearBox);
      const isSharp = tile.level <= view.level || ZOOM * 2 ** tile.level <= MAX_UPSAMPLING;
      if (isSharp && hasArea(box)) view.map.hotRegions.markSeen(box);
    }
    view.map.hotRegions.saveSeenBoxes();
  }

  showProgress() {
    if (!this.view.map) return;
    const { hotRegions: { regions, tiles, seenCount, isComplete }, isBenign } = this.view.map;
    if (!tiles.length) return setStatus("region-status", this.regionIndex !== null && "No part of this map stands out.");
    const [kind, parts] = [isBenign ? "attended" : "hot", []];
    if (this.regionIndex !== null) parts.push(`Region ${this.regionIndex + 1} of ${regions.length}`);
    if (metadata.hasPixels && (parts.length || seenCount)) {
      parts.push(`${isComplete ? "All" : `${seenCount} of`} ${tiles.length} ${kind} tiles seen`);
    }
    setStatus("region-status", parts.join(" · "));
    getElement("region-status").classList.toggle("complete", isComplete);
  }
}
