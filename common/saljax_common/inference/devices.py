"""Dtype selection and sharding for the local devices, and the stage that runs batches on them."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from saljax_common.config import PRECISIONS
from saljax_common.errors import UsageError
from saljax_common.inference import executables
from saljax_common.inference.model import QUANTIZE_OUTPUT, State
from saljax_common.runtime.machine import get_cpu_features
from saljax_common.runtime.parallel import check_not_forked


def has_accelerator() -> bool:
    """Returns whether JAX's default backend is a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def get_compute_dtype(precision: str = "auto") -> Any:
    """Returns the dtype of the operands of a network's matmuls at inference.

    Args:
        precision: "float32", "bfloat16", or "auto" for bfloat16 if the hardware supports it.

    Returns:
        The float32 or the bfloat16 dtype.

    Raises:
        UsageError: If `precision` is any other value.
    """
    if precision not in PRECISIONS:
        raise UsageError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}.")
    if precision != "auto":
        return jnp.dtype(precision)
    return jnp.dtype(jnp.bfloat16 if _has_bfloat16(jax.local_devices()[0]) else jnp.float32)


def _has_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":
        return "avx512_bf16" in get_cpu_features()
    capability = _get_compute_capability(device)
    if capability.startswith("gfx"):
        return not capability.startswith(("gfx8", "gfx900", "gfx906", "gfx10"))
    return not capability or is_ampere_or_later(device)


def is_ampere_or_later(device: Any) -> bool:
    """Returns whether `device` is an NVIDIA GPU with bfloat16 and cuDNN's fused attention."""
    capability = _get_compute_capability(device)
    return capability[:1].isdigit() and float(capability) >= 8


def _get_compute_capability(device: Any) -> str:
    """Returns a number such as "7.5" for an NVIDIA GPU, "gfx..." for an AMD GPU, and else ""."""
    return str(getattr(device, "compute_capability", ""))


def prefers_int8(precision: str) -> bool:
    """Returns whether `precision` is "auto" on a CPU with VNNI, the int8 dot product instructions.

    A network whose accuracy in int8 has been validated then runs its large layers in int8.
    """
    has_vnni = not get_cpu_features().isdisjoint({"avx512_vnni", "avx_vnni"})
    return precision == "auto" and has_vnni and not has_accelerator()


def describe_precision(precision: str) -> str:
    """Returns the dtypes that `precision` selects on this machine, for a model's fingerprint.

    Raises:
        UsageError: If `precision` is not one of `PRECISIONS`.
    """
    return str(get_compute_dtype(precision)) + ("+int8" if prefers_int8(precision) else "")


def get_result_dtype(dtype: Any) -> Any:
    """Returns the dtype of matmul results and of convolutions.

    Args:
        dtype: The dtype of the matmuls' operands.

    Returns:
        `dtype` on an accelerator, and float32 on a CPU, where every other dtype is slower.
    """
    return dtype if has_accelerator() else jnp.float32


def get_training_dtype(precision: str) -> Any:
    """Returns the dtype of the operands of a network's matmuls in training.

    Args:
        precision: As for `get_compute_dtype`, except that "auto" is float32 on every CPU, so that
            runs on different CPUs agree closely.

    Returns:
        The float32 or the bfloat16 dtype.

    Raises:
        UsageError: If `precision` is not one of `PRECISIONS`.
    """
    if precision == "auto" and not has_accelerator():
        precision = "float32"
    return get_compute_dtype(precision)


def to_unit_range(pixels: Any) -> jax.Array:
    """Converts pixel values, which are transferred to a device as uint8, to float32.

    Args:
        pixels: An array of any shape: uint8, or floats in [0, 1].

    Returns:
        Float32 values in [0, 1], of the same shape.
    """
    return jnp.asarray(pixels, jnp.float32) / (255 if pixels.dtype == jnp.uint8 else 1)


@jax.jit
def quantize_maps(maps: jax.Array) -> jax.Array:
    """Quantizes saliency maps on the device, which makes their transfer four times smaller.

    Args:
        maps: Float32 maps of any shape, which are clipped to [0, 1].

    Returns:
        The same uint8 values as `imaging.quantize_map`. Maps of another dtype are not converted.
    """
    if maps.dtype != jnp.float32:
        return maps
    # The host adds 0.5 and truncates. XLA could fuse that addition with this multiplication, which
    # changes the rounding. The two differ only at the float32 below 0.5, whose sum rounds to 1.
    scaled = jnp.clip(maps, 0, 1) * 255
    is_nonzero = scaled >= np.nextafter(np.float32(0.5), np.float32(0))
    return jnp.maximum(jax.lax.round(scaled), is_nonzero).astype(jnp.uint8)


def make_shardings(devices: Sequence[jax.Device]) -> tuple[NamedSharding, NamedSharding]:
    """Creates the shardings for data parallelism.

    Args:
        devices: The devices of a mesh with the single axis "batch".

    Returns:
        The sharding that replicates an array, and the one that partitions its leading axis.
    """
    mesh = Mesh(np.array(devices), ("batch",))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))


@contextlib.contextmanager
def leave_caller_context() -> Iterator[None]:
    """Evaluates operations eagerly, outside the caller's transformations, mesh and 64-bit mode."""
    with jax.core.eval_context(), jax.set_mesh(None), jax.enable_x64(False):
        yield


def round_up(count: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


class DeviceStage:
    """Runs a jitted function on batches that are sharded over this host's devices.

    Batches are padded to one size, so the function compiles once for each input shape. Images whose
    inputs differ in shape run in separate batches.

    Attributes:
        function: The pure function of the params and a batch.
        stored_params: The params in their original shapes, including any pruned units.
        inputs: The state keys that `function` reads.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Mapping[str, Any]],
        params: Any,
        inputs: Sequence[str],
        cpu_batch_size: int = 4,
        accelerator_batch_size: int = 64,
        compact_params: Callable[[Any], Any] | None = None,
        quantize_params: Callable[[Any], Any] | None = None,
    ) -> None:
        """Creates the stage, and transfers its params to the devices.

        Args:
            function: A pure `function(params, batch)` that maps the state entries `inputs` to new
                entries. Every entry has a leading batch axis.
            params: A pytree of arrays.
            inputs: The state keys that `function` reads.
            cpu_batch_size: The default batch size for each CPU device.
            accelerator_batch_size: The default batch size for each GPU or TPU.
            compact_params: Maps `params` to equivalent params with which `function` runs faster.
            quantize_params: Maps the compacted params to the int8 params that batches run with.

        Raises:
            UsageError: If this process was forked after JAX started.
        """
        self.function, self.stored_params, self.inputs = function, params, tuple(inputs)
        self._cpu_batch_size, self._accelerator_batch_size = cpu_batch_size, accelerator_batch_size
        self._compact_params, self._quantize_params = compact_params, quantize_params
        self._on_devices  # noqa: B018 (An eager transfer frees the host's copy of the params.)

    def __getstate__(self) -> dict[str, Any]:
        """Omits cached properties and JAX arrays, so that unpickling does not initialize JAX.

        A process pool hangs if unpickling raises in one of its workers.
        """
        state = {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}
        return state | {"stored_params": jax.device_get(self.stored_params)}

    @property
    def batch_size(self) -> int:
        """The default number of images in a batch, over all local devices."""
        size = self._accelerator_batch_size if has_accelerator() else self._cpu_batch_size
        return size * jax.local_device_count()

    def get_pruned_params(self) -> Any:
        """Returns `stored_params` after any compaction, and before any quantization."""
        if self._compact_params:
            return self._compact_params(self.stored_params)
        return self.stored_params

    def get_runtime_params(self) -> Any:
        """Returns the params that batches run with: `get_pruned_params`, after any quantization."""
        params = self.get_pruned_params()
        return self._quantize_params(params) if self._quantize_params else params

    @functools.cached_property
    def _on_devices(self) -> Callable[[State], State]:
        """The jitted function of a host batch, bound to the params on the devices."""
        check_not_forked()
        replicated, batch_sharding = make_shardings(jax.local_devices())
        with leave_caller_context():
            self.stored_params = jax.device_put(self.stored_params, replicated)
            params = jax.device_put(self.get_runtime_params(), replicated)
        run_function = executables.jit_with_export_cache(
            functools.partial(run_with_highest_precision, self.function)
        )
        return lambda batch: run_function(params, jax.device_put(batch, batch_sharding))

    def __call__(self, states: Sequence[State], batch_size: int) -> list[State]:
        """Runs `function` on the devices.

        Args:
            states: At most `batch_size` states, each of which has the entries `inputs`.
            batch_size: The padded batch size, before rounding up to a multiple of the device count.

        Returns:
            Each state's new entries, as NumPy arrays. If all states of a batch set
            `QUANTIZE_OUTPUT`, the only entry is "saliency", as `quantize_maps` returns it.

        Raises:
            UsageError: If this process was forked after JAX started.
        """
        check_not_forked()
        padded_size = round_up(batch_size, jax.local_device_count())
        indices_by_shape = collections.defaultdict(list)
        for index, state in enumerate(states):
            indices_by_shape[tuple(np.shape(state[key]) for key in self.inputs)].append(index)
        results: list[State] = [{} for _ in states]
        for indices in indices_by_shape.values():
            padded_indices = indices + indices[:1] * (padded_size - len(indices))
            batch = {key: np.stack([states[i][key] for i in padded_indices]) for key in self.inputs}
            with leave_caller_context():
                outputs = self._on_devices(batch)
                if all(states[index].get(QUANTIZE_OUTPUT) for index in indices):
                    outputs = {"saliency": quantize_maps(outputs["saliency"])}
                outputs = jax.device_get(outputs)
            for row, index in enumerate(indices):
                results[index] = {key: output[row] for key, output in outputs.items()}
        return results


def run_with_highest_precision(function: Callable, params: Any, batch: State) -> State:
    """Returns `function(params, batch)`, computed with the matmul precision "highest".

    An accelerator's default precision rounds float32 matmuls differently for each batch size.
    """
    with jax.default_matmul_precision("highest"):
        return function(params, batch)
