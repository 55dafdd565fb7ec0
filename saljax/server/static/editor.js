// The dialog that compares an image with its cutout, and corrects the cutout.

import { requestOutput } from "./api.js";
import { setImageBlob } from "./files.js";
import { downloadItem, updateItem } from "./gallery.js";
import { watchGestures } from "./gestures.js";
import { drawMarks, getBox, getCorrectionOptions } from "./marks.js";
import { getStyleOptions } from "./settings.js";
import { Viewport } from "./viewport.js";

const MAX_ORIGINAL_SIZE = 4096;
const MIN_BOX_SIZE = 4; // In CSS pixels. A smaller drag is a click.
const ZOOM_STEP = 1.5;
const SPLIT_STEP = 5;
const DRAWING_KEYS = "Keyboard: arrows move, and Space starts and ends.";
const TOOL_HELP = {
  compare: ["Drag to compare. To correct the cutout, choose Box, Keep or Erase.", ""],
  box: ["Drag a box around the object to keep.", DRAWING_KEYS],
  keep: ["Draw a short stroke on what is missing: it extends to the object's edges.", DRAWING_KEYS],
  erase: ["Draw a short stroke on what should be removed.", DRAWING_KEYS],
  pan: ["Drag to move the image. Scroll or pinch to zoom.", "Keyboard: arrows move."],
};
const TOOL_SHORTCUTS = { c: "compare", b: "box", k: "keep", e: "erase", p: "pan" };
const BUTTON_SHORTCUTS = { "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-fit" };

const getElement = (id) => document.getElementById(id);
const dialog = getElement("editor");
const viewport = new Viewport(getElement("viewport"), getElement("layers"));

let item = null;
let activeMark = null; // The mark that is being dragged.
let originalRequest = null;
let cutoutRequest = null;

/** Opens the editor on `editedItem`, an item of the gallery whose size is known. */
export function openEditor(editedItem) {
  item = editedItem;
  getElement("editor-title").textContent = item.file.name;
  dialog.showModal();
  selectTool("compare");
  setSplit(50);
  viewport.fitImage(item.size);
  loadOriginal();
  loadCutout(item.state !== "done");
}

/** The server renders the original, because browsers differ in formats and in EXIF rotation. */
async function loadOriginal() {
  const { signal } = (originalRequest = new AbortController());
  const { width, height } = item.size;
  const scale = Math.min(1, MAX_ORIGINAL_SIZE / Math.max(width, height));
  const canvas = [width, height].map((length) => Math.ceil(length * scale)).join("x");
  try {
    const options = { output: "thumbnail", format: "jpg", canvas };
    const { blob } = await requestOutput(item.file, options, signal);
    if (signal.aborted) return;
    for (const id of ["before-layer", "context-layer"]) setImageBlob(getElement(id), blob);
  } catch (error) {
    if (!signal.aborted) showStatus(error.message, true);
  }
}

/** Shows the cutout without a background or a canvas, so that it aligns with the original. */
async function loadCutout(isItemStale) {
  cutoutRequest?.abort();
  const { signal } = (cutoutRequest = new AbortController());
  const editedItem = item;
  const hasStyle = Object.keys(getStyleOptions()).length > 0;
  renderMarks();
  showStatus("Updating…");
  getElement("editor-download").disabled = true;
  try {
    const itemUpdate = isItemStale && updateItem(editedItem);
    if (hasStyle) {
      const options = { output: "cutout", ...(await getCorrectionOptions(item.marks, item.size)) };
      const { blob } = await requestOutput(editedItem.file, options, signal);
      if (!signal.aborted) setImageBlob(getElement("after-layer"), blob);
    }
    await itemUpdate;
    if (signal.aborted) return;
    if (item.state === "failed") throw new Error(item.message);
    if (!hasStyle) setImageBlob(getElement("after-layer"), item.result);
    getElement("editor-download").disabled = false;
    showStatus(item.hasObject ? "Up to date" : "No object found");
  } catch (error) {
    if (!signal.aborted) showStatus(error.message, true);
  }
}

function showStatus(message, isError = false) {
  getElement("editor-status").textContent = message;
  getElement("editor-status").classList.toggle("has-error", isError);
}

function renderMarks() {
  const isMarkActive = activeMark && activeMark.tool !== "compare";
  drawMarks(getElement("marks"), isMarkActive ? [...item.marks, activeMark] : item.marks, item.size);
  const counts = { undo: item.undoStack, redo: item.redoStack, reset: item.marks };
  for (const [id, { length }] of Object.entries(counts)) {
    if (!length && document.activeElement === getElement(id)) getElement("viewport").focus();
    getElement(id).disabled = !length;
  }
}

function commitMarks(marks) {
  item.undoStack.push(item.marks);
  Object.assign(item, { marks, redoStack: [] });
  loadCutout(true);
}

function restoreMarks(sourceStack, targetStack) {
  targetStack.push(item.marks);
  item.marks = sourceStack.pop();
  loadCutout(true);
}

function setSplit(percentage) {
  getElement("split").value = percentage; // The input clamps the value.
  getElement("layers").style.setProperty("--split", `${getElement("split").value}%`);
}

function selectTool(name) {
  dialog.querySelector(`[name=tool][value=${name}]`).checked = true;
  getElement("viewport").dataset.tool = name;
  getElement("split-setting").hidden = name !== "compare";
  getElement("brush-setting").hidden = name === "compare";
  getElement("brush-size").disabled = name !== "keep" && name !== "erase";
  const [help, keyboardHelp] = TOOL_HELP[name];
  const span = document.createElement("span");
  Object.assign(span, { className: "keyboard-help", textContent: keyboardHelp });
  getElement("tool-help").replaceChildren(`${help} `, span);
  tool.cancelDrag();
}

/** Returns whether `mark` is a box of a usable size, or a stroke that touches the image. */
function isUsableMark(mark) {
  if (mark.tool === "box") {
    const [left, top, right, bottom] = getBox(mark, item.size);
    return Math.min(right - left, bottom - top) * viewport.scale >= MIN_BOX_SIZE;
  }
  const { width, height } = item.size;
  return mark.points.some(([x, y]) => x >= 0 && y >= 0 && x < width && y < height);
}

const tool = {
  getName: () => getElement("viewport").dataset.tool,
  isDragging: () => activeMark !== null,
  moveSplit: (direction) => setSplit(getElement("split").valueAsNumber + SPLIT_STEP * direction),
  startDrag(point) {
    const width = Math.max(1, getElement("brush-size").valueAsNumber / viewport.scale);
    activeMark = { tool: tool.getName(), points: [], width };
    tool.moveCursor(point);
  },
  moveCursor(point) {
    const { style } = getElement("cursor");
    Object.assign(style, { left: `${point[0]}px`, top: `${point[1]}px` });
    style.setProperty("--diameter", `${getElement("brush-size").value}px`);
    if (!activeMark) return;
    const imagePoint = viewport.toImagePoint(point);
    if (activeMark.tool === "compare") return setSplit((100 * imagePoint[0]) / item.size.width);
    activeMark.points.push(imagePoint);
    renderMarks();
  },
  endDrag() {
    const mark = activeMark;
    tool.cancelDrag();
    if (mark?.points.length && isUsableMark(mark)) commitMarks([...item.marks, mark]);
  },
  cancelDrag() {
    activeMark = null;
    renderMarks();
  },
};

const buttonActions = {
  undo: () => restoreMarks(item.undoStack, item.redoStack),
  redo: () => restoreMarks(item.redoStack, item.undoStack),
  reset: () => commitMarks([]),
  "zoom-in": () => viewport.zoomBy(ZOOM_STEP),
  "zoom-out": () => viewport.zoomBy(1 / ZOOM_STEP),
  "zoom-fit": () => viewport.fitImage(),
  "editor-download": () => downloadItem(item),
  "editor-close": () => dialog.close(),
};
for (const [id, action] of Object.entries(buttonActions)) {
  getElement(id).addEventListener("click", action);
}
getElement("tools").addEventListener("change", (event) => selectTool(event.target.value));
getElement("split").addEventListener("input", (event) => setSplit(event.target.value));
watchGestures(getElement("viewport"), viewport, tool);

// The listener is on the document, because a focused button that is disabled loses the focus.
document.addEventListener("keydown", (event) => {
  if (!dialog.open) return;
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) {
    if (key !== "z" && key !== "y") return;
    getElement(key === "y" || event.shiftKey ? "redo" : "undo").click();
  } else if (key in BUTTON_SHORTCUTS) getElement(BUTTON_SHORTCUTS[key]).click();
  else if (key in TOOL_SHORTCUTS && !event.altKey) {
    selectTool(TOOL_SHORTCUTS[key]);
    getElement("viewport").focus();
  } else return;
  event.preventDefault();
});

dialog.addEventListener("close", () => {
  originalRequest.abort();
  cutoutRequest.abort();
  for (const image of dialog.querySelectorAll("img")) setImageBlob(image, null);
});
