"""A causal, motion-compensated filter that removes flicker from the maps of consecutive frames."""

import numpy as np
from jaxtyping import UInt8
from PIL import Image
from scipy import ndimage

from saljax.rendering.objects import select_object
from saljax.rendering.style import DEFAULT_THRESHOLD, Style
from saljax.video.flow import Flow, Plane, blur_planes, estimate_flow, warp_plane
from saljax_common import imaging
from saljax_common.inference.model import Saliency

FLOW_SHAPE = (160, 160)
MAX_MAP_SIZE = 640
MAX_AVERAGED_FRAMES = 5
"""The time constant of the running mean."""
RESIDUAL_RANGE = (0.04, 0.10)
"""The history's weight falls from 1 to 0 over these luminance errors after motion compensation."""
MIN_SCENE_CORRELATION = 0.35
MAX_DROPOUT_SECONDS, MAX_ONSET_SECONDS = 1.0, 0.2
"""How long the model must omit a tracked region, or include a new one, before the map follows."""
_MIN_REGION_SIZE = 7
"""A narrower disagreement, in cells of `FLOW_SHAPE`, is a moving outline and is never delayed."""
_BACKGROUND_WEIGHT = 0.02


class MapStabilizer:
    """Filters the maps of one clip. A scene cut resets its state."""

    def __init__(self, style: Style, shape: tuple[int, int]) -> None:
        """Creates a filter that tracks the object of `style.keep` in frames of `shape`."""
        self._style, self._shape = style, shape
        self._luminance: Plane | None = None
        self._seconds = 0.0

    def filter_map(
        self, rgb: UInt8[np.ndarray, "h w 3"], saliency: Saliency, seconds: float
    ) -> Saliency:
        """Filters the next frame's map.

        Args:
            rgb: The frame, uint8 [h, w, 3].
            saliency: Its independent map, float32 in [0, 1] at any resolution; 1 is salient.
            seconds: Its timestamp.

        Returns:
            The filtered map, in the same format.
        """
        gray = Image.fromarray(rgb).convert("L").resize(FLOW_SHAPE, Image.Resampling.BILINEAR)
        previous, luminance = self._luminance, np.asarray(gray) / np.float32(255)
        self._luminance, flow = luminance, None
        if previous is not None:
            saliency = imaging.resize_image(saliency, self._mean.shape)
            flow = self._update_state(previous, luminance, saliency, seconds - self._seconds)
        if flow is None:
            self._reset_state(saliency)
        self._seconds = seconds
        return self._track_object(flow) if self._style.keep else self._mean

    def _reset_state(self, saliency: Saliency) -> None:
        self._mean = imaging.resize_image(saliency, tuple(np.minimum(saliency.shape, MAX_MAP_SIZE)))
        self._frame_counts = np.ones(FLOW_SHAPE, np.float32)
        self._evidence = np.zeros(FLOW_SHAPE, np.float32)
        self._selection = np.zeros(FLOW_SHAPE, np.float32)

    def _update_state(
        self, previous: Plane, current: Plane, saliency: Saliency, elapsed: float
    ) -> Flow | None:
        """Blends `saliency` into the running mean, and returns the flow, or None at a scene cut."""
        observed, history = (imaging.resize_image(m, FLOW_SHAPE) for m in (saliency, self._mean))
        previous = previous + (current.mean() - previous.mean())  # Compensates for exposure.
        flow = estimate_flow(previous, current, np.maximum(observed, history) + _BACKGROUND_WEIGHT)
        expected = warp_plane(previous, flow)
        if _is_scene_cut(expected, current):
            return None
        history = warp_plane(history, flow)
        weights = np.maximum(observed, history) + _BACKGROUND_WEIGHT
        total, weight = blur_planes(np.stack([weights * np.abs(expected - current), weights]), 9)
        low, high = RESIDUAL_RANGE
        confidence = np.clip((high - total / weight) / (high - low), 0, 1)

        counts = confidence * warp_plane(self._frame_counts, flow)
        self._frame_counts = np.minimum(counts + 1, MAX_AVERAGED_FRAMES)
        is_held = self._update_evidence(observed, history, flow, confidence, elapsed)
        gain = imaging.resize_image(~is_held / self._frame_counts, saliency.shape)
        mean = warp_plane(self._mean, flow)
        self._mean = mean + gain * (saliency - mean)
        return flow

    def _update_evidence(
        self, observed: Plane, history: Plane, flow: Flow, confidence: Plane, elapsed: float
    ) -> np.ndarray:
        """Returns the cells that keep their history, although the model has switched their region.

        A cell's evidence is the net time for which the model has agreed with its history.
        """
        is_dropped, is_added = (
            ndimage.maximum_filter(
                ndimage.minimum_filter(difference > 0.5, _MIN_REGION_SIZE), 2 * _MIN_REGION_SIZE + 1
            )
            for difference in (history - observed, observed - history)
        )
        is_disputed = is_dropped | is_added
        evidence = (confidence > 0.25) * warp_plane(self._evidence, flow)
        evidence += np.where(is_disputed, np.float32(-elapsed), np.float32(elapsed))
        if not (is_dropped & (evidence > 0)).any():  # Otherwise the model switched objects.
            evidence = np.where(is_added, np.minimum(evidence, MAX_ONSET_SECONDS), evidence)
        self._evidence = np.clip(evidence, 0, MAX_DROPOUT_SECONDS)
        return is_disputed & (evidence > 0) & (confidence > 0.25)

    def _track_object(self, flow: Flow | None) -> Saliency:
        """Returns the object that overlaps the last selection, or else that of `style.keep`."""
        style, shape = self._style, self._shape
        if flow is not None:
            is_object = imaging.resize_image(self._mean, FLOW_SHAPE) > (
                style.threshold or DEFAULT_THRESHOLD
            )
            self._selection = warp_plane(self._selection, flow)
            depth = ndimage.distance_transform_cdt(is_object & (self._selection > 0))
            if depth.any():
                row, column = np.unravel_index(depth.argmax(), FLOW_SHAPE)
                style = Style(threshold=style.threshold, keep=(int(column), int(row)))
                shape = FLOW_SHAPE
        selected = select_object(self._mean, shape, style)
        if selected.any():
            self._selection = imaging.resize_image(selected, FLOW_SHAPE).round(1)
        return selected


def _is_scene_cut(expected: Plane, current: Plane) -> bool:
    """Returns whether a frame's details are uncorrelated with those of the warped last frame."""
    planes = np.stack([expected, current])
    # Clipping limits the weight of strong edges that outlast a cut, such as a letterbox's.
    first, second = np.clip(blur_planes(planes, 3) - blur_planes(planes, 9), -0.02, 0.02)
    energy = np.sqrt(np.mean(first**2) * np.mean(second**2))
    return bool(np.mean(first * second) <= MIN_SCENE_CORRELATION * energy)
