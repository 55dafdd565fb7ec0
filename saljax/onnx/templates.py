"""The parts of each graph that depend on the image's size, in ONNX's text format.

Each graph scans over the batch. A node in the domain `jax` is a placeholder for a converted JAX
function, which has static shapes. Pairs of integers are (rows, columns).
OpenCV reads `value_int` attributes as int32, so integer constants are tensors.
"""

import string
from collections.abc import Mapping

_UNPACK_PAIRS = "\n".join(
    f"{name}_{axis} = Gather({name}, {axis})"
    for name in ("input_size", "start", "span", "count", "offset", "size")
    for axis in "yx"
)
_RESAMPLING_FUNCTIONS = """
# The matrix [count, input_size] of an antialiased bilinear resize of `span` input pixels from
# `start` to `size` output pixels from `offset`. Other output pixels repeat the nearest one.
# Distances are integers, because a runtime may compute floats in bfloat16.
<domain: "local", opset_import: ["": 20]>
MakeMatrix (input_size, start, span, count, offset, size) => (matrix) {
  zero = Constant<value=int64 {0}>()
  one = Constant<value=int64 {1}>()
  two = Constant<value=int64 {2}>()
  axis_1 = Constant<value=int64[1] {1}>()
  output_indices = Range(zero, count, one)
  shifted_indices = Sub(output_indices, offset)
  last_index = Sub(size, one)
  nonnegative_indices = Max(shifted_indices, zero)
  clipped_indices = Min(nonnegative_indices, last_index)
  output_step = Mul(span, two)
  output_starts = Mul(clipped_indices, output_step)
  output_centers = Add(output_starts, span)
  output_column = Unsqueeze(output_centers, axis_1)

  input_indices = Range(zero, input_size, one)
  relative_indices = Sub(input_indices, start)
  input_step = Mul(size, two)
  input_starts = Mul(relative_indices, input_step)
  input_centers = Add(input_starts, size)

  differences = Sub(output_column, input_centers)
  float_differences = Cast<to=1>(differences)
  distances = Abs(float_differences)
  radius = Max(input_step, output_step)
  float_radius = Cast<to=1>(radius)
  signed_weights = Sub(float_radius, distances)
  weights = Relu(signed_weights)
  weight_sums = ReduceSum(weights, axis_1)
  matrix = Div(weights, weight_sums)
}

# Applies `MakeMatrix` to both axes of `planes` [channels, height, width].
<domain: "local", opset_import: ["": 20, "local": 1]>
Resample (planes, start, span, count, offset, size) => (resampled) {
  y = Constant<value=int64 {0}>()
  x = Constant<value=int64 {1}>()
  input_size = Shape<start=1>(planes)
  $unpack_pairs
  row_matrix = local.MakeMatrix(input_size_y, start_y, span_y, count_y, offset_y, size_y)
  column_matrix = local.MakeMatrix(input_size_x, start_x, span_x, count_x, offset_x, size_x)
  transposed_matrix = Transpose<perm=[1, 0]>(column_matrix)
  rows = MatMul(row_matrix, planes)
  resampled = MatMul(rows, transposed_matrix)
}

# Resizes the whole of `planes` [channels, height, width] to `size`.
<domain: "local", opset_import: ["": 20, "local": 1]>
ResizePlanes (planes, size) => (resized) {
  origin = Constant<value=int64[2] {0, 0}>()
  input_size = Shape<start=1>(planes)
  resized = local.Resample(planes, origin, input_size, size, origin, size)
}"""

_PREDICT_MAP = """
    axis_0 = Constant<value=int64[1] {0}>()
    pixel_axes = Constant<value=int64[2] {1, 2}>()
    planes = Transpose<perm=[2, 0, 1]>(image)
    channel_maxima = ReduceMax(planes, pixel_axes)
    channel_minima = ReduceMin(planes, pixel_axes)
    channel_ranges = Sub(channel_maxima, channel_minima)
    max_range = ReduceMax(channel_ranges, axis_0)
    blank_range = Constant<value_float=$blank_range>()
    has_content = GreaterOrEqual(max_range, blank_range)
    content_factor = Cast<to=1>(has_content)

    square_size = Constant<value=int64[2] {$input_size, $input_size}>()
    square = local.ResizePlanes(planes, square_size)
    network_map = jax.PredictMap(square)
    square_map = Mul(network_map, content_factor)
    image_size = Shape<start=1>(planes)
    full_map = local.ResizePlanes(square_map, image_size)
"""
_CLIP_OUTPUT = """
    output_plane = Squeeze(output, axis_0)
    min_value = Constant<value_float=0.0>()
    max_value = Constant<value_float=1.0>()
    result = Clip(output_plane, min_value, max_value)
"""

MODEL = """
model (float[batch, height, width, 3] images) => (float[batch, height, width] maps) {
  maps = Scan<num_scan_inputs=1, body=predict_map (float[?, ?, 3] image) => (float[?, ?] result) {
    $predict_map
    output = Identity(full_map)
    $clip_output
  }>(images)
}"""

MATTING = """
matting (float[batch, $size, $size, 3] images, float[batch, $size, $size] coarse)
=> (float[batch, $size, $size] opacity) {
  opacity = Scan<num_scan_inputs=2, body=predict_alpha (
    float[$size, $size, 3] image, float[$size, $size] map
  ) => (float[$size, $size] alpha) {
    alpha = jax.PredictAlpha(image, map)
  }>(images, coarse)
}"""

# The working image is in the top left corner of a canvas with a static size.
CUTOUT = """
cutout (float[batch, height, width, 3] images) => (float[batch, height, width] alpha) {
  alpha = Scan<num_scan_inputs=1, body=cut_out (float[?, ?, 3] image) => (float[?, ?] result) {
    $predict_map
    relative_start, relative_margin = jax.ComputeCropMargins(square_map)
    float_size = Cast<to=1>(image_size)
    exact_start = Mul(relative_start, float_size)
    truncated_start = Cast<to=7>(exact_start)
    ones = Constant<value=int64[2] {1, 1}>()
    last_pixel = Sub(image_size, ones)
    start = Min(truncated_start, last_pixel)
    exact_margin = Mul(relative_margin, float_size)
    margin = Cast<to=7>(exact_margin)
    stop = Sub(image_size, margin)
    exact_span = Sub(stop, start)
    span = Max(exact_span, ones)
    float_span = Cast<to=1>(span)
    float_working_size = jax.ComputeWorkingSize(float_span)
    exact_working_size = Cast<to=7>(float_working_size)
    canvas_size = Constant<value=int64[2] {$canvas_size, $canvas_size}>()
    working_size = Min(exact_working_size, canvas_size)

    origin = Constant<value=int64[2] {0, 0}>()
    canvas = local.Resample(planes, start, span, canvas_size, origin, working_size)
    $coarse_map_nodes
    canvas_alpha = jax.EstimateAlpha(canvas, coarse)
    padded_alpha = local.Resample(canvas_alpha, origin, working_size, image_size, start, span)
    crop_mask = local.MakeCropMask(image_size, start, span)
    output = Mul(padded_alpha, crop_mask)
    $clip_output
  }>(images)
}

# Returns [height, width], which is 1 in the `span` pixels from `start` and 0 elsewhere.
<domain: "local", opset_import: ["": 20, "local": 1]>
MakeCropMask (size, start, span) => (mask) {
  y = Constant<value=int64 {0}>()
  x = Constant<value=int64 {1}>()
  rows = local.MakeIntervalMask(size, start, span, y)
  columns = local.MakeIntervalMask(size, start, span, x)
  axis_1 = Constant<value=int64[1] {1}>()
  row_mask = Unsqueeze(rows, axis_1)
  mask = Mul(row_mask, columns)
}

<domain: "local", opset_import: ["": 20]>
MakeIntervalMask (sizes, starts, spans, axis) => (mask) {
  zero = Constant<value=int64 {0}>()
  one = Constant<value=int64 {1}>()
  size = Gather(sizes, axis)
  start = Gather(starts, axis)
  span = Gather(spans, axis)
  indices = Range(zero, size, one)
  offsets = Sub(indices, start)
  is_after_start = GreaterOrEqual(offsets, zero)
  is_before_stop = Less(offsets, span)
  is_inside = And(is_after_start, is_before_stop)
  mask = Cast<to=1>(is_inside)
}"""

_INITIAL_COARSE_MAP = """
    coarse = local.Resample(full_map, start, span, canvas_size, origin, working_size)
"""

_REFINED_COARSE_MAP = """
    crop_size = Constant<value=int64[2] {$crop_size, $crop_size}>()
    crop = local.Resample(canvas, origin, working_size, crop_size, origin, crop_size)
    network_crop_map = jax.PredictCropMap(crop)
    refined_map = local.ResizePlanes(network_crop_map, crop_size)
    initial_map = local.Resample(full_map, start, span, crop_size, origin, crop_size)
    merged = jax.MergeMaps(initial_map, refined_map, relative_start, relative_margin, float_size)
    coarse = local.Resample(merged, origin, crop_size, canvas_size, origin, working_size)
"""


def fill_template(template: str, constants: Mapping[str, float]) -> str:
    """Returns `template` with its fragments and `constants`, followed by its local functions."""
    fragments = {
        "predict_map": _PREDICT_MAP,
        "clip_output": _CLIP_OUTPUT,
        "coarse_map_nodes": _REFINED_COARSE_MAP
        if "crop_size" in constants
        else _INITIAL_COARSE_MAP,
        "unpack_pairs": _UNPACK_PAIRS,
    }
    text = string.Template(template + _RESAMPLING_FUNCTIONS).safe_substitute(fragments)
    return string.Template(text).substitute(constants)
