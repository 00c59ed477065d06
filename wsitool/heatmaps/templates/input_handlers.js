// Mouse, touch and keyboard handlers.
function addPointerHandlers(view, readout) {
  const { canvas, minimap } = view;
  const activePointers = new Map();
  let isMouse = true; // of the last press
  const getPosition = (event, element = canvas) => {
    const { left, top } = element.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const measurePinch = () => {
    const [[x1, y1], [x2, y2] = [x1, y1]] = activePointers.values();
    return { midpoint: [(x1 + x2) / 2, (y1 + y2) / 2], distance: Math.hypot(x1 - x2, y1 - y2) || 1 };
  };
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    isMouse = event.pointerType === "mouse";
    canvas.setPointerCapture(event.pointerId);
    activePointers.set(event.pointerId, getPosition(event));
  };
  canvas.onclick = (event) => readout.setPosition(getPosition(event), !isMouse);
  canvas.onpointerup = canvas.onpointercancel = (event) => activePointers.delete(event.pointerId);
  canvas.onpointerleave = (event) => event.pointerType === "mouse" && readout.setPosition(null);
  canvas.onpointermove = (event) => {
    if (event.pointerType === "mouse") readout.setPosition(getPosition(event));
    if (!activePointers.has(event.pointerId)) return;
    const previousPinch = measurePinch();
    activePointers.set(event.pointerId, getPosition(event));
    const pinch = measurePinch();
    view.panAndZoom(previousPinch.midpoint, pinch.midpoint, pinch.distance / previousPinch.distance);
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    // Browsers report a touchpad pinch as small wheel deltas with ctrlKey set.
    const deltaScale = event.ctrlKey ? 100 : 400;
    view.panAndZoom(getPosition(event), getPosition(event), Math.exp(-event.deltaY / deltaScale));
  };
  canvas.ondblclick = (event) => view.panAndZoom(getPosition(event), getPosition(event), 2);
  minimap.onpointerdown = minimap.onpointermove = (event) => {
    if (event.buttons !== 1) return;
    const [[x, y], [left, top, boxWidth]] = [getPosition(event, minimap), view.minimapBox];
    const downsample = boxWidth / minimap.getBoundingClientRect().width;
    view.setCenter(left + x * downsample, top + y * downsample);
  };
}

// The arrow keys move the slide, unless they edit text or the user has tabbed to a control.
function addArrowKeyHandlers(view) {
  const directions = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
  let isFocusFromKeyboard = false;
  addEventListener("pointerdown", () => (isFocusFromKeyboard = false));
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    isFocusFromKeyboard ||= key === "Tab";
    const isControl = isFocusFromKeyboard && target.matches("select, [type=range], [type=radio], aside");
    if (!directions[key] || hasBrowserModifier(event) || isTextField(target) || isControl) return;
    event.preventDefault();
    view.panAndZoom([0, 0], directions[key].map((sign) => 100 * sign));
  });
}
