"""Connected components of binary masks."""

import numpy as np
from jaxtyping import Bool, Int


def label_components(mask: Bool[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    """Returns labels that number the 8-connected components of `mask` from 1; background is 0."""
    from scipy import ndimage  # Imported here: map and mask outputs do not need SciPy.

    return ndimage.label(mask, np.ones((3, 3)))[0]


def select_seeded_components(
    mask: Bool[np.ndarray, "h w"], seeds: Bool[np.ndarray, "h w"]
) -> Bool[np.ndarray, "h w"]:
    """Returns the connected components of `mask` that contain a pixel of `seeds`."""
    labels = label_components(mask)
    is_selected = np.zeros(labels.max() + 1, bool)
    is_selected[labels[seeds & mask]] = True
    return is_selected[labels]
