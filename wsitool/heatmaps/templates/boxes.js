// Geometry of boxes, which are [x, y, width, height]. Boxes on the slide are in level-0 pixels.
function isIntersecting([x1, y1, width1, height1], [x2, y2, width2, height2]) {
  return x1 < x2 + width2 && x2 < x1 + width1 && y1 < y2 + height2 && y2 < y1 + height1;
}

const toEdges = ([x, y, width, height]) => [x, y, x + width, y + height];
const fromEdges = ([left, top, right, bottom]) => [left, top, right - left, bottom - top];
const hasArea = ([, , width, height]) => width > 0 && height > 0;

// Return the intersection, which has no area if the boxes are disjoint.
function intersectBoxes(first, second) {
  const [a, b] = [toEdges(first), toEdges(second)];
  return fromEdges(a.map((edge, index) => (index < 2 ? Math.max : Math.min)(edge, b[index])));
}

function computeBoundingBox(boxes) {
  const extend = (a, b) => a.map((edge, index) => (index < 2 ? Math.min : Math.max)(edge, b[index]));
  return fromEdges(boxes.map(toEdges).reduce(extend));
}

// Return up to four boxes that cover the part of `box` outside `hole`.
function subtractBox(box, hole) {
  if (!isIntersecting(box, hole)) return [box];
  const [left, top, right, bottom] = toEdges(box);
  const [holeLeft, holeTop, holeRight, holeBottom] = toEdges(intersectBoxes(box, hole));
  return [
    [left, top, right, holeTop],
    [left, holeTop, holeLeft, holeBottom],
    [holeRight, holeTop, right, holeBottom],
    [left, holeBottom, right, bottom],
  ].map(fromEdges).filter(hasArea);
}
