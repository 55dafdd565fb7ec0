// Displays, names, archives and downloads blobs.

const ZIP_VERSION = 20;
const ZIP_UTF8_FLAG = 0x800;
const MAX_ZIP_BYTES = 2 ** 32 - 1;
const MAX_ZIP_ENTRY_COUNT = 2 ** 16 - 1;
const DOWNLOAD_URL_LIFETIME_MS = 60_000;
const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});

/** Shows `blob` in the element `image`, or nothing if it is null, and frees the previous blob. */
export function setImageBlob(image, blob) {
  if (image.src) URL.revokeObjectURL(image.src);
  if (blob) image.src = URL.createObjectURL(blob);
  else image.removeAttribute("src");
}

/** Returns the output file name for the input `inputName` and the cutout `blob`. */
export function getCutoutName(inputName, blob) {
  const stem = inputName.replace(/\.[^.]*$/, "").replace(/[\\/:*?"<>|\p{Cc}]/gu, "_") || "image";
  return `${stem}_cutout.${blob.type.replace("image/", "").replace("jpeg", "jpg")}`;
}

/** Saves `blob` as a download named `name`. */
export function downloadBlob(blob, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_URL_LIFETIME_MS);
}

/**
 * Creates a ZIP archive without compression. A repeated name gets a numeric suffix.
 * @param {{name: string, blob: Blob}[]} entries The files.
 * @returns {Promise<Blob>} The archive.
 * @throws {Error} If the files exceed the limits of the 32-bit format.
 */
export async function createZip(entries) {
  const [fileParts, directoryParts, usedNames] = [[], [], new Set()];
  const [time, date] = getDosTimestamp(new Date());
  let offset = 0;
  for (const { name, blob } of entries) {
    const nameBytes = new TextEncoder().encode(reserveUniqueName(name, usedNames));
    const checksum = computeCrc32(new Uint8Array(await blob.arrayBuffer()));
    const sharedFields = [
      Uint16Array.of(ZIP_VERSION, ZIP_UTF8_FLAG, 0, time, date),
      Uint32Array.of(checksum, blob.size, blob.size),
      Uint16Array.of(nameBytes.length, 0),
    ];
    const record = new Blob([Uint32Array.of(0x04034b50), ...sharedFields, nameBytes, blob]);
    fileParts.push(record);
    directoryParts.push(Uint32Array.of(0x02014b50), Uint16Array.of(ZIP_VERSION), ...sharedFields);
    directoryParts.push(Uint16Array.of(0, 0, 0), Uint32Array.of(0, offset), nameBytes);
    offset += record.size;
  }
  const directory = new Blob(directoryParts);
  if (offset + directory.size > MAX_ZIP_BYTES || entries.length > MAX_ZIP_ENTRY_COUNT) {
    throw new Error("The cutouts exceed a ZIP's limit of 4 GB: remove some, or choose WebP.");
  }
  const endRecord = [
    Uint32Array.of(0x06054b50),
    Uint16Array.of(0, 0, entries.length, entries.length),
    Uint32Array.of(directory.size, offset),
    Uint16Array.of(0),
  ];
  return new Blob([...fileParts, directory, ...endRecord], { type: "application/zip" });
}

/** Names are compared in lowercase, because many file systems are case-insensitive. */
function reserveUniqueName(name, usedNames) {
  let uniqueName = name;
  for (let count = 2; usedNames.has(uniqueName.toLowerCase()); count++) {
    uniqueName = name.replace(/(?=\.[^.]*$)/, `_${count}`);
  }
  usedNames.add(uniqueName.toLowerCase());
  return uniqueName;
}

function getDosTimestamp(date) {
  return [
    (date.getHours() << 11) | (date.getMinutes() << 5) | (date.getSeconds() >> 1),
    ((date.getFullYear() - 1980) << 9) | ((date.getMonth() + 1) << 5) | date.getDate(),
  ];
}

function computeCrc32(bytes) {
  let checksum = -1;
  for (let index = 0; index < bytes.length; index++) {
    checksum = CRC_TABLE[(checksum ^ bytes[index]) & 255] ^ (checksum >>> 8);
  }
  return ~checksum >>> 0;
}
