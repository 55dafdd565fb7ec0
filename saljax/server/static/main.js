// Connects the file picker, dropping, pasting and the settings to the gallery.

import { openEditor } from "./editor.js";
import { addFiles, downloadAllItems, refreshItems, removeItems } from "./gallery.js";
import { watchSettings } from "./settings.js";

const imageInput = document.getElementById("image-input");

document.getElementById("choose-images").addEventListener("click", () => imageInput.click());
document.getElementById("download-all").addEventListener("click", downloadAllItems);
document.getElementById("remove-all").addEventListener("click", () => removeItems());
watchSettings(refreshItems);

imageInput.addEventListener("change", () => {
  addFiles(imageInput.files, openEditor);
  imageInput.value = ""; // Choosing the same file again must fire another change event.
});

document.addEventListener("paste", (event) => addFiles(event.clipboardData.files, openEditor));

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    document.body.classList.toggle("is-dragging", type === "dragover");
    if (event.target.type === "file") return; // The background's input handles its own drops.
    event.preventDefault();
    if (type === "drop") addFiles(event.dataTransfer.files, openEditor);
  });
}
