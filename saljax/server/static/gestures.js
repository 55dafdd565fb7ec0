// Translates mouse, touch and keyboard input on the viewport to drags, zooming and panning.

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const [KEY_STEP, SHIFT_KEY_STEP] = [10, 50];
const WHEEL_PIXELS_PER_DOUBLING = 400;
const MIDDLE_BUTTON = 1;

/**
 * Listens for input on `element`.
 * @param {HTMLElement} element The viewport's element.
 * @param {Viewport} viewport Receives the zooming and panning.
 * @param {object} tool The current tool: `getName()`, `isDragging()`, `startDrag(point)`,
 *     `moveCursor(point)`, `endDrag()`, `cancelDrag()` and `moveSplit(direction)`.
 */
export function watchGestures(element, viewport, tool) {
  const pointers = new Map();
  let cursor = null;

  element.addEventListener("pointerdown", (event) => {
    if (event.button > MIDDLE_BUTTON) return;
    element.setPointerCapture(event.pointerId);
    cursor = viewport.getEventPoint(event);
    pointers.set(event.pointerId, cursor);
    if (pointers.size > 1 || event.button === MIDDLE_BUTTON) tool.cancelDrag();
    else if (tool.getName() !== "pan") tool.startDrag(cursor);
  });

  element.addEventListener("pointermove", (event) => {
    const previous = pointers.get(event.pointerId);
    cursor = viewport.getEventPoint(event);
    tool.moveCursor(cursor);
    if (!previous) return;
    pointers.set(event.pointerId, cursor);
    if (tool.isDragging()) return;
    const other = [...pointers.values()].find((point) => point !== cursor);
    if (other) {
      const midpoint = cursor.map((value, axis) => (value + other[axis]) / 2);
      viewport.zoomBy(getDistance(cursor, other) / getDistance(previous, other), midpoint);
    }
    viewport.panBy(cursor.map((value, axis) => (value - previous[axis]) / pointers.size));
  });

  element.addEventListener("pointerup", (event) => {
    if (pointers.delete(event.pointerId)) tool.endDrag();
  });

  element.addEventListener("pointercancel", (event) => {
    if (pointers.delete(event.pointerId)) tool.cancelDrag();
  });

  element.addEventListener("wheel", (event) => {
    event.preventDefault();
    viewport.zoomBy(2 ** (-event.deltaY / WHEEL_PIXELS_PER_DOUBLING), viewport.getEventPoint(event));
  }, { passive: false });

  element.addEventListener("keydown", (event) => {
    const direction = ARROW_DIRECTIONS[event.key];
    const delta = direction?.map((sign) => sign * (event.shiftKey ? SHIFT_KEY_STEP : KEY_STEP));
    const isDrawingTool = !["compare", "pan"].includes(tool.getName());
    cursor ??= viewport.center;
    if (delta && tool.getName() === "compare") tool.moveSplit(direction[0]);
    else if (delta && tool.getName() === "pan") viewport.panBy(delta.map((value) => -value));
    else if (delta) {
      const target = cursor.map((value, axis) => value + delta[axis]);
      cursor = target.map((value, axis) => Math.min(Math.max(value, 0), 2 * viewport.center[axis]));
      viewport.panBy(cursor.map((value, axis) => value - target[axis])); // Scrolls at an edge.
      tool.moveCursor(cursor);
    } else if (isDrawingTool && (event.key === " " || event.key === "Enter")) {
      if (event.repeat) return;
      if (tool.isDragging()) tool.endDrag();
      else tool.startDrag(cursor);
    } else if (event.key === "Escape" && tool.isDragging()) tool.cancelDrag();
    else return tool.moveCursor(cursor);
    event.preventDefault();
  });
}

function getDistance([x1, y1], [x2, y2]) {
  return Math.max(1, Math.hypot(x1 - x2, y1 - y2));
}
