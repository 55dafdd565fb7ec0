// The form that selects the background, the canvas and the format.

const form = document.getElementById("settings");
const fields = form.elements;

/** Returns the API options that the form selects. Defaults are omitted. */
export function getStyleOptions() {
  const backgrounds = { color: fields.color.value, image: fields.backgroundImage.files[0] };
  const { value: background } = fields.background;
  const canvas = fields.canvas.value === "custom" ? fields.size.value.trim() : fields.canvas.value;
  const options = {
    background: background in backgrounds ? backgrounds[background] : background,
    ...(canvas === "crop" ? { crop: "true" } : { canvas }),
    margin: canvas && fields.margin.value,
    format: fields.format.value !== "png" && fields.format.value,
  };
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value));
}

/** Calls `onChange` whenever a setting changes. */
export function watchSettings(onChange) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("change", () => {
    showRelevantFields();
    onChange();
  });
  showRelevantFields();
}

function showRelevantFields() {
  document.getElementById("color-setting").hidden = fields.background.value !== "color";
  document.getElementById("image-setting").hidden = fields.background.value !== "image";
  document.getElementById("size-setting").hidden = fields.canvas.value !== "custom";
  document.getElementById("margin-setting").hidden = !fields.canvas.value;
}
