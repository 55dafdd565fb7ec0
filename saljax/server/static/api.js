// The client of POST /api/predict.

/**
 * Requests one output, and retries for as long as the server's queue is full.
 * @param {File} file The input image.
 * @param {Object<string, string|Blob>} options The output options, by name.
 * @param {AbortSignal} signal Cancels the request.
 * @returns {Promise<{blob: Blob, width: number, height: number, hasObject: boolean}>} The output,
 *     and the size of the upright input.
 * @throws {Error} With a message for the user, if the request fails.
 */
export async function requestOutput(file, options, signal) {
  const body = new FormData();
  body.append("image", file);
  for (const [name, value] of Object.entries(options)) body.append(name, value);
  for (;;) {
    const response = await fetch("api/predict", { method: "POST", body, signal }).catch(() => {
      throw new Error("The upload failed: the file is unreadable, or the server is unreachable.");
    });
    if (response.ok) {
      const [width, height] = response.headers.get("X-Image-Size").split("x").map(Number);
      const hasObject = response.headers.get("X-Object-Found") === "true";
      return { blob: await response.blob(), width, height, hasObject };
    }
    const retrySeconds = Number(response.headers.get("Retry-After"));
    if (response.status !== 503 || !retrySeconds) throw new Error(await readErrorMessage(response));
    await new Promise((resolve) => setTimeout(resolve, 1000 * retrySeconds));
  }
}

async function readErrorMessage(response) {
  const { detail } = await response.json().catch(() => ({}));
  if (!detail) return `The server responded with status ${response.status}.`;
  return detail[0].toUpperCase() + detail.slice(1);
}
