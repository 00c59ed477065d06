// A map's hot regions: the screens that cover them, and the tiles that have been seen.
class HotRegions {
  screens = []; // { center, regionIndex } of each screen that has been planned
  screenIndex = -1;
  seenCount = 0;

  // `regions` has the `rings` and the `tiles` (top-left corners) of each region, highest first.
  // Each tile tracks the boxes within it that are still `unseen`, and those that are `unplanned`.
  // `storageKey` names the entry of `sessionStorage` that keeps the seen tiles across page loads.
  constructor(regions, tileSize, storageKey) {
    this.storageKey = storageKey;
    this.regions = regions
      .map(({ rings, tiles: corners }) => {
        const boxes = corners.map(([x, y]) => intersectBoxes([x, y, tileSize, tileSize], metadata.bounds));
        const tiles = boxes.filter(hasArea).map((box) => ({ box, unseen: [box], unplanned: [box] }));
        return { rings, tiles, box: computeBoundingBox(boxes) };
      })
      .filter(({ tiles }) => tiles.length);
    this.tiles = this.regions.flatMap(({ tiles }) => tiles);
    for (const box of this.readSeenBoxes()) this.markSeen(box);
    this.savedCount = this.seenCount;
  }

  // A browser may deny access to the storage. The count then starts at 0 on each page load.
  readSeenBoxes() {
    try {
      return JSON.parse(sessionStorage.getItem(this.storageKey)) ?? [];
    } catch {
      return [];
    }
  }

  saveSeenBoxes() {
    if (this.savedCount === this.seenCount) return;
    this.savedCount = this.seenCount;
    const boxes = this.tiles.filter(({ unseen }) => !unseen.length).map(({ box }) => box);
    try {
      sessionStorage.setItem(this.storageKey, JSON.stringify(boxes));
    } catch {
      // The storage is denied or full.
    }
  }

  get isComplete() {
    return this.seenCount === this.tiles.length;
  }

  findTiles(box) {
    const regions = this.regions.filter((region) => isIntersecting(region.box, box));
    return regions.flatMap(({ tiles }) => tiles.filter((tile) => isIntersecting(tile.box, box)));
  }

  markPlanned(box) {
    for (const tile of this.findTiles(box)) tile.unplanned = tile.unplanned.flatMap((part) => subtractBox(part, box));
  }

  markSeen(box) {
    this.markPlanned(box);
    for (const tile of this.findTiles(box).filter(({ unseen }) => unseen.length)) {
      tile.unseen = tile.unseen.flatMap((part) => subtractBox(part, box));
      if (!tile.unseen.length) this.seenCount++;
    }
  }

  // Return the next screen if `step` is 1, or the previous if it is -1. A new screen has `size`.
  stepScreen(step, size) {
    this.screenIndex = Math.max(0, this.screenIndex + step);
    return (this.screens[this.screenIndex] ??= this.planScreen(size));
  }

  // Cover each region in rows, from left to right. After the last region, return to the parts that
  // were left before their pixels had loaded, or else start again.
  planScreen([width, height]) {
    const hasUnplannedPart = (tile) => tile.unplanned.length;
    if (!this.tiles.some(hasUnplannedPart)) {
      for (const tile of this.tiles) tile.unplanned = this.isComplete ? [tile.box] : tile.unseen;
    }
    const regionIndex = this.regions.findIndex(({ tiles }) => tiles.some(hasUnplannedPart));
    const { tiles, box: [, regionTop] } = this.regions[regionIndex];
    const parts = tiles.flatMap((tile) => tile.unplanned);
    const rowTop = regionTop + Math.floor((computeBoundingBox(parts)[1] - regionTop) / height) * height;
    const rowParts = parts.filter(([, y]) => y < rowTop + height);
    const screenBox = [computeBoundingBox(rowParts)[0], rowTop, width, height];
    const content = computeBoundingBox(rowParts.map((part) => intersectBoxes(part, screenBox)).filter(hasArea));
    this.markPlanned(screenBox);
    return { center: [content[0] + content[2] / 2, content[1] + content[3] / 2], regionIndex };
  }
}
