// Marks are the corrections of one image. A mark is {tool, points, width}, where `tool` is "box",
// "keep" or "erase", and the points [x, y] and the brush width are in pixels of the upright image.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Returns the [left, top, right, bottom] of a box mark, clamped to an image of `size`. */
export function getBox({ points }, size) {
  const corners = [points[0], points.at(-1)];
  const xs = corners.map(([x]) => Math.round(Math.min(Math.max(x, 0), size.width)));
  const ys = corners.map(([, y]) => Math.round(Math.min(Math.max(y, 0), size.height)));
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

/** Replaces the content of the element `svg` with `marks`. */
export function drawMarks(svg, marks, size) {
  const paths = getActiveMarks(marks).map((mark) => {
    const path = document.createElementNS(SVG_NAMESPACE, "path");
    path.setAttribute("class", mark.tool);
    path.setAttribute("d", getPathData(mark, size));
    path.setAttribute("stroke-width", mark.width);
    return path;
  });
  svg.setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
  svg.replaceChildren(...paths);
}

/** Converts `marks` to the API options `box` and `hints`, for an image of `size`. */
export async function getCorrectionOptions(marks, size) {
  const options = {};
  const box = marks.findLast((mark) => mark.tool === "box");
  if (box) options.box = getBox(box, size).join();
  const strokes = marks.filter((mark) => mark.tool !== "box");
  if (strokes.length) options.hints = await encodeHints(strokes, size);
  return options;
}

/** Returns the strokes and the last box, which supersedes earlier boxes. */
function getActiveMarks(marks) {
  const box = marks.findLast((mark) => mark.tool === "box");
  return marks.filter((mark) => mark.tool !== "box" || mark === box);
}

function getPathData(mark, size) {
  if (mark.tool !== "box") return `M${mark.points[0]}l0.01,0L${mark.points.join(" ")}`;
  const [left, top, right, bottom] = getBox(mark, size);
  return `M${left},${top}H${right}V${bottom}H${left}Z`;
}

async function encodeHints(strokes, size) {
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [size.width, size.height];
  const context = canvas.getContext("2d");
  for (const stroke of context ? strokes : []) {
    context.lineCap = context.lineJoin = "round";
    context.lineWidth = stroke.width;
    context.strokeStyle = stroke.tool === "keep" ? "white" : "black";
    context.stroke(new Path2D(getPathData(stroke, size)));
  }
  const blob = await new Promise((resolve) => canvas.toBlob(resolve));
  canvas.width = 0; // Frees the pixels without waiting for garbage collection.
  if (!blob) throw new Error("The image is too large for brushes in this browser: use the box.");
  return blob;
}
