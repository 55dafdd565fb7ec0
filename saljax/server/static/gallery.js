// The list of images: their cards, and the queue of their requests.

import { requestOutput } from "./api.js";
import { createZip, downloadBlob, getCutoutName, setImageBlob } from "./files.js";
import { getCorrectionOptions } from "./marks.js";
import { getStyleOptions } from "./settings.js";

const MAX_CONCURRENT_REQUESTS = 4; // Of a browser's six connections, two remain for the editor.

const gallery = document.getElementById("gallery");
const summary = document.getElementById("summary");
const downloadAllButton = document.getElementById("download-all");

// An item is {file, card, state, message, marks, undoStack, redoStack, size, result, hasObject,
// request}. Its state is "pending", "done" or "failed". `request` is the AbortController of its
// request in flight.
const items = new Set();

/** Adds a card for each of `files`, and requests its cutout. `onEdit` takes the item to edit. */
export function addFiles(files, onEdit) {
  for (const file of files) {
    const card = document.getElementById("card-template").content.firstElementChild.cloneNode(true);
    const item = { file, card, marks: [], undoStack: [], redoStack: [] };
    card.querySelector(".file-name").textContent = file.name;
    card.querySelector(".file-name").title = file.name;
    const actions = {
      Edit: () => onEdit(item),
      Download: () => downloadItem(item),
      Retry: () => refreshItems([item]),
      Remove: () => removeItems([item]),
    };
    for (const [label, action] of Object.entries(actions)) {
      const button = card.querySelector(`.${label.toLowerCase()}`);
      button.setAttribute("aria-label", `${label} ${file.name}`);
      button.addEventListener("click", action);
    }
    card.querySelector(".preview").addEventListener("click", actions.Edit);
    items.add(item);
    gallery.append(card);
    setState(item, "pending", "Waiting…");
  }
  startRequests();
}

/** Requests the cutouts of `staleItems` again, with the current settings and marks. */
export function refreshItems(staleItems = items) {
  for (const item of staleItems) {
    cancelRequest(item);
    setState(item, "pending", "Waiting…");
  }
  startRequests();
}

/** Requests the cutout of `item` without queueing. Resolves when the item's state is final. */
export async function updateItem(item) {
  cancelRequest(item);
  const { signal } = (item.request = new AbortController());
  setState(item, "pending", "Processing…");
  try {
    const corrections = await getCorrectionOptions(item.marks, item.size);
    const options = { output: "cutout", ...getStyleOptions(), ...corrections };
    const { blob, width, height, hasObject } = await requestOutput(item.file, options, signal);
    if (signal.aborted) return;
    Object.assign(item, { result: blob, hasObject, size: { width, height } });
    setImageBlob(item.card.querySelector("img"), blob);
    const message = item.marks.length ? "Corrected" : "Done";
    setState(item, "done", hasObject ? message : "No object found. Edit it to select one.");
  } catch (error) {
    if (signal.aborted) return;
    setState(item, "failed", error.message);
  }
  item.request = null;
  startRequests();
}

/** Removes the cards of `removedItems`, and cancels their requests. */
export function removeItems(removedItems = items) {
  for (const item of removedItems) {
    const neighbor = item.card.nextElementSibling ?? item.card.previousElementSibling;
    cancelRequest(item);
    setImageBlob(item.card.querySelector("img"), null);
    item.card.remove();
    items.delete(item);
    (neighbor?.querySelector(".remove") ?? document.getElementById("choose-images")).focus();
  }
  startRequests();
}

/** Downloads the cutout of `item`, whose state must be "done". */
export function downloadItem({ file, result }) {
  downloadBlob(result, getCutoutName(file.name, result));
}

/** Downloads every finished cutout in one ZIP archive. */
export async function downloadAllItems() {
  const entries = filterItems("done").map(({ file, result }) => ({
    name: getCutoutName(file.name, result),
    blob: result,
  }));
  try {
    downloadBlob(await createZip(entries), "cutouts.zip");
  } catch (error) {
    summary.textContent = error.message;
  }
}

function cancelRequest(item) {
  item.request?.abort();
  item.request = null;
}

function filterItems(state) {
  return [...items].filter((item) => item.state === state);
}

function startRequests() {
  const pendingItems = filterItems("pending");
  const queuedItems = pendingItems.filter((item) => !item.request);
  const freeCount = MAX_CONCURRENT_REQUESTS - (pendingItems.length - queuedItems.length);
  queuedItems.slice(0, Math.max(0, freeCount)).forEach(updateItem);

  const [doneCount, failedCount] = [filterItems("done").length, filterItems("failed").length];
  const failures = failedCount ? `, ${failedCount} failed` : "";
  summary.textContent = `${doneCount} of ${items.size} done${failures}`;
  document.getElementById("results").hidden = !items.size;
  downloadAllButton.disabled = !doneCount || pendingItems.length > 0;
}

function setState(item, state, message) {
  const { card } = Object.assign(item, { state, message });
  card.dataset.state = state;
  card.querySelector(".card-status").textContent = message;
  card.querySelector("img").hidden = !item.result || state === "failed";
  card.querySelector(".edit").disabled = card.querySelector(".preview").disabled = !item.size;
  card.querySelector(".edit").hidden = state === "failed" && !item.size;
  card.querySelector(".download").disabled = state !== "done";
  card.querySelector(".download").hidden = state === "failed";
  card.querySelector(".retry").hidden = state !== "failed";
  if (state === "pending") downloadAllButton.disabled = true;
}
