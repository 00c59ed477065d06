// The values of the map tile under the mouse, or of the tile that was tapped.
class TileReadout {
  position = null; // on the canvas, in CSS pixels
  tappedView = null; // for a tap, the view in which it happened

  constructor(view) {
    this.view = view;
  }

  get viewKey() {
    return String([this.view.x, this.view.y, this.view.zoom]);
  }

  setPosition(position, isTap = false) {
    Object.assign(this, { position, tappedView: isTap ? this.viewKey : null });
    this.update();
  }

  // Call this after every change of the view or the map. If tiles overlap, use the nearest center.
  update() {
    const { map } = this.view;
    if (this.tappedView && this.tappedView !== this.viewKey) this.position = null;
    if (!this.position || !map || !hasResource(`${map.name}/values`)) return setStatus("values", null);
    map.valuesRequest ??= fetchJson(getResourceUrl(`${map.name}/values`)).then((values) => {
      map.values = values;
      this.update();
    }, showLoadError);
    const table = map.values ?? { x: [] };
    const [x, y] = this.view.toSlidePoint(...this.position).map((coordinate) => coordinate - map.tileSize / 2);
    let [nearestRow, minDistance] = [null, map.tileSize / 2];
    for (let row = 0; row < table.x.length; row++) {
      const distance = Math.max(Math.abs(table.x[row] - x), Math.abs(table.y[row] - y));
      if (distance <= minDistance) [nearestRow, minDistance] = [row, distance];
    }
    const nonNullColumns = Object.entries(table).filter(([, column]) => (column[nearestRow] ?? null) !== null);
    setStatus("values", nonNullColumns.map(([name, column]) => `${name} ${column[nearestRow]}`).join("  ·  "));
  }
}
