// Outlines, rank labels and the scale bar, drawn over the slide in screen pixels.
const LINE_STYLES = {
  tissue: [["#00c83c", 2]],
  lesion: [["#000", 5], ["#00e5ff", 3]],
  denseLesion: [["#00e5ff", 1]],
  region: [["#fff", 3.5], ["#f57c00", 2]],
};
const [SEEN_COLOR, UNSEEN_COLOR] = ["#1a5fd0", "#f57c00"];
// More rings than this, with a smaller median size in screen pixels, would merge into a solid fill.
const [DENSE_RING_COUNT, DENSE_RING_SIZE] = [20, 40];
const MIN_BOX_SIZE = 4;
const LABEL_SIZE = 18;
const SCALE_BAR_CLEARANCE = 40; // from the top of the scale bar to the bottom of the canvas

function strokePath(context, path, styles) {
  for (const [color, width] of styles) {
    Object.assign(context, { strokeStyle: color, lineWidth: width, lineJoin: "round" });
    context.stroke(path);
  }
}

function drawOverlays(context, view) {
  const { outlines, map, visibleBox } = view;
  if (view.areOutlinesVisible && outlines) {
    drawTileBoxes(context, view, outlines.boxes);
    drawRings(context, view, outlines.contours.tissue, LINE_STYLES.tissue);
  }
  if (view.areOutlinesVisible && map && (view.isStepping || !map.isBenign)) {
    const regions = map.hotRegions.regions.filter(({ box }) => isIntersecting(box, visibleBox));
    drawRings(context, view, regions.flatMap(({ rings }) => rings), LINE_STYLES.region);
  }
  if (view.areAnnotationsVisible && outlines) drawAnnotations(context, view, outlines);
  if (view.areOutlinesVisible && map) drawRankLabels(context, view, map);
  drawScaleBar(context, view);
}

function drawAnnotations(context, view, outlines) {
  const rings = outlines.contours.lesion;
  const computeRingSize = (ring) => Math.max(...computeBoundingBox(ring.map(([x, y]) => [x, y, 0, 0])).slice(2));
  outlines.medianRingSize ??= rings.map(computeRingSize).sort((a, b) => a - b)[rings.length >> 1];
  const isDense = rings.length > DENSE_RING_COUNT && outlines.medianRingSize * view.zoom < DENSE_RING_SIZE;
  drawRings(context, view, rings, isDense ? LINE_STYLES.denseLesion : LINE_STYLES.lesion);
}

function drawTileBoxes(context, view, boxes) {
  const [path, { visibleBox, zoom }] = [new Path2D(), view];
  for (const [x, y, size] of boxes) {
    const box = [x, y, size, size];
    if (size * zoom >= MIN_BOX_SIZE && isIntersecting(box, visibleBox)) path.rect(...view.toScreenBox(box));
  }
  strokePath(context, path, view.isMapVisible ? [["#fff", 5], ["#003cff", 3]] : [["#003cff", 1]]);
}

function drawRings(context, view, rings, styles) {
  const path = new Path2D();
  for (const ring of rings) {
    path.moveTo(...view.toScreenPoint(...ring[0]));
    for (const point of ring) path.lineTo(...view.toScreenPoint(...point));
  }
  strokePath(context, path, styles);
}

// Mark each hot tile on the minimap. Unseen tiles are drawn last, so that none of them is hidden.
// The image is cached, because a map can have tens of thousands of hot tiles.
function drawSeenTiles(context, { map: { hotRegions }, minimapBox }, toMinimapBox) {
  const key = String([hotRegions.seenCount, minimapBox]);
  if (hotRegions.minimapLayer?.key !== key) {
    const layerContext = new OffscreenCanvas(context.canvas.width, context.canvas.height).getContext("2d");
    for (const [color, isSeen] of [[SEEN_COLOR, true], [UNSEEN_COLOR, false]]) {
      layerContext.fillStyle = color;
      for (const { box } of hotRegions.tiles.filter(({ unseen }) => !unseen.length === isSeen)) {
        const [x, y, width, height] = toMinimapBox(box);
        layerContext.fillRect(x - 1, y - 1, width + 2, height + 2);
      }
    }
    hotRegions.minimapLayer = { image: layerContext.canvas, key };
  }
  context.drawImage(hotRegions.minimapLayer.image, 0, 0);
}

// Yield candidate centers for a tile's rank label, with a cost that grows with the distance from
// the tile. In a large tile, the label fits inside.
function* generateLabelCandidates([x, y, size]) {
  if (size >= 5 * LABEL_SIZE) yield { center: [x + LABEL_SIZE / 2, y + LABEL_SIZE / 2], cost: 0, isInside: true };
  for (let ring = 0; ring < 9; ring++) {
    for (let direction = 0; direction < 16; direction++) {
      const [dx, dy] = [Math.sin((direction * Math.PI) / 8), -Math.cos((direction * Math.PI) / 8)];
      const diagonalFactor = 1 / Math.max(Math.abs(dx), Math.abs(dy));
      const distance = (size / 2 + LABEL_SIZE / 2 + 6) * diagonalFactor + ring * LABEL_SIZE;
      yield { center: [x + size / 2 + dx * distance, y + size / 2 + dy * distance], cost: ring + diagonalFactor };
    }
  }
}

// Position each rank label as near its tile as possible without covering a hot region, a top tile
// or another label.
function layOutRankLabels(view, map) {
  const tileBoxes = map.topTiles.map(([x, y]) => view.toScreenBox([x, y, map.tileSize, map.tileSize]));
  const screenBox = [LABEL_SIZE, LABEL_SIZE, view.width - 2 * LABEL_SIZE, view.height - 2 * LABEL_SIZE];
  const labels = [];
  const computePenalty = ([x, y], isInside) => {
    const paddedBox = [x - 2, y - 2, LABEL_SIZE + 4, LABEL_SIZE + 4];
    const obstacles = [...(isInside ? [] : tileBoxes), ...labels.map((label) => label.box)];
    const offsets = [0, LABEL_SIZE / 2, LABEL_SIZE];
    const isHot = offsets.some((dx) => offsets.some((dy) => map.isAboveThreshold(...view.toSlidePoint(x + dx, y + dy))));
    const overlapCount = obstacles.filter((box) => isIntersecting(paddedBox, box)).length;
    return 1000 * overlapCount + (isIntersecting(paddedBox, screenBox) ? 0 : 500) + (isHot && !isInside ? 8 : 0);
  };
  tileBoxes.forEach((tileBox, rank) => {
    if (!isIntersecting(tileBox, screenBox)) return;
    let bestCandidate = { cost: Infinity };
    for (const { center, cost, isInside } of generateLabelCandidates(tileBox)) {
      const box = [center[0] - LABEL_SIZE / 2, center[1] - LABEL_SIZE / 2, LABEL_SIZE, LABEL_SIZE];
      const totalCost = cost < bestCandidate.cost ? cost + computePenalty(box, isInside) : cost;
      if (totalCost < bestCandidate.cost) bestCandidate = { cost: totalCost, box, center, isInside };
    }
    labels.push({ ...bestCandidate, tileBox, rank });
  });
  return labels;
}

function drawRankLabels(context, view, map) {
  const [labels, path] = [layOutRankLabels(view, map), new Path2D()];
  for (const { tileBox, center, isInside } of labels) {
    path.rect(...tileBox);
    if (isInside) continue;
    path.moveTo(tileBox[0] + tileBox[2] / 2, tileBox[1] + tileBox[3] / 2);
    path.lineTo(...center);
  }
  strokePath(context, path, [["#222", 1]]);
  for (const { box, center, rank } of labels) {
    context.fillStyle = "#fff";
    context.fillRect(...box);
    context.strokeRect(...box);
    drawText(context, rank + 1, center);
  }
}

function drawText(context, text, [x, y]) {
  context.font = "13px system-ui, sans-serif";
  Object.assign(context, { fillStyle: "#222", textAlign: "center", textBaseline: "middle" });
  context.fillText(text, x, y + 1);
}

// Return the label and screen width of a bar whose length is 1, 2 or 5 times a power of ten.
function computeScaleBar({ zoom, width }) {
  const unitsPerPixel = (metadata.mpp || 1) / zoom;
  const maxLength = Math.min(180, width / 2.5) * unitsPerPixel;
  const power = 10 ** Math.floor(Math.log10(maxLength));
  const length = power * [5, 2, 1].find((factor) => factor * power <= maxLength);
  const metricLabel = length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
  return { label: metadata.mpp ? metricLabel : `${length} pixels`, barWidth: length / unitsPerPixel };
}

function drawScaleBar(context, view) {
  const { label, barWidth } = computeScaleBar(view);
  const [boxWidth, top] = [Math.max(barWidth, 80), view.height - SCALE_BAR_CLEARANCE];
  context.fillStyle = "#fff";
  context.fillRect(8, top, boxWidth + 16, 32);
  drawText(context, label, [16 + boxWidth / 2, top + 11]);
  context.fillStyle = "#000";
  context.fillRect(16 + (boxWidth - barWidth) / 2, top + 22, barWidth, 4);
}
