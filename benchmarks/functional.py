"""Times `Model.apply`, `saljax.metrics` and a training step, each against a baseline.

python -m benchmarks.functional [--parts=apply,metrics,step] [--cpu_time]
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from skimage import data

import saljax
from examples.own_unet import UNet
from saljax import metrics
from saljax.custom.config import CustomConfig
from saljax.custom.training import make_task
from saljax_common import imaging
from saljax_common.training.components import TaskOptions
from saljax_common.training.step import StepRunner

_IMAGE_SHAPES = {"400 × 300": (300, 400), "12 megapixels": (3000, 4000)}
_BATCH_SIZE = 8

Cases = dict[str, tuple[Callable[[], Any], Callable[[], Any]]]
"""For each row's label, the function to time and its baseline."""


def _make_apply_cases() -> Cases:
    """Compares `model.apply` of floats on the device with `model(image)` of uint8 pixels."""
    model = saljax.load()
    cases: Cases = {}
    for label, shape in _IMAGE_SHAPES.items():
        rgb = imaging.resize_image(data.chelsea(), shape)
        images = jnp.asarray(rgb[None] / np.float32(255))
        cases[f"`apply`, {label}, against `model(image)`"] = (
            functools.partial(model.apply, model.params, images),
            functools.partial(model, rgb),
        )
    return cases


def _make_metric_cases() -> Cases:
    """Compares MAE, F, E and S in one `jit` with the nine metrics of `saljax.score`."""
    functions = metrics.mae, metrics.f_measure, metrics.e_measure, metrics.s_measure

    @jax.jit
    def compute_metrics(saliency: jax.Array, mask: jax.Array) -> list[jax.Array]:
        return [function(saliency, mask) for function in functions]

    cases: Cases = {}
    for label, shape in _IMAGE_SHAPES.items():
        saliency = imaging.resize_image(data.chelsea()[..., 0], shape)
        mask = imaging.resize_image(data.horse() * np.uint8(255), shape) < 128
        device_arrays = jnp.asarray(saliency / np.float32(255)), jnp.asarray(mask)
        cases[f"four `metrics`, {label}, against `saljax.score`"] = (
            functools.partial(compute_metrics, *device_arrays),
            functools.partial(saljax.score, saliency, mask, "raw"),
        )
    return cases


def _make_step_cases() -> Cases:
    """Compares saljax's step of the example U-Net with a plain optax step, without augmentation."""
    return {
        f"training step, {_BATCH_SIZE} × {size}², against plain optax": (
            _make_saljax_step(size),
            _make_optax_step(size),
        )
        for size in (32, 128)
    }


def _make_saljax_step(size: int) -> Callable[[], Any]:
    config = CustomConfig(size=size, batch_size=_BATCH_SIZE, augment=False)
    options = TaskOptions(loss=optax.sigmoid_binary_cross_entropy)
    task = make_task(config, UNet(), options, optax.adam(1e-3))
    example = task.prepare_example(data.chelsea(), data.chelsea()[..., 0])
    batch = [jnp.stack([example] * _BATCH_SIZE)]
    runner = StepRunner(task, example.shape, jax.eval_shape(task.init, jax.random.key(0)), {})
    (phase,) = task.phases
    state = runner.init_state(phase, runner.init_params())

    def run_step() -> Any:
        nonlocal state
        state, _ = runner.run_step(phase, state, batch, 0)
        return state

    return run_step


def _make_optax_step(size: int) -> Callable[[], Any]:
    key, optimizer = jax.random.key(0), optax.adam(1e-3)
    images = jax.random.uniform(key, (_BATCH_SIZE, size, size, 3))
    variables = jax.jit(UNet().init, static_argnums=2)(key, images, False)

    def compute_loss(params: Any, variables: Any, images: jax.Array, key: jax.Array) -> Any:
        logits, batch_stats = UNet().apply(
            variables | {"params": params}, images, True, rngs=key, mutable=["batch_stats"]
        )
        return optax.sigmoid_binary_cross_entropy(logits, images[..., :1]).mean(), batch_stats

    @jax.jit
    def train_step(variables: Any, optimizer_state: Any, images: jax.Array, key: jax.Array) -> Any:
        params = variables["params"]
        grads, batch_stats = jax.grad(compute_loss, has_aux=True)(params, variables, images, key)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return batch_stats | {"params": optax.apply_updates(params, updates)}, optimizer_state

    optimizer_state = optimizer.init(variables["params"])
    return functools.partial(train_step, variables, optimizer_state, images, key)


def main() -> None:
    """Prints a Markdown table of the minimum time of five calls, the first of which compiles."""
    factories = {
        "apply": _make_apply_cases,
        "metrics": _make_metric_cases,
        "step": _make_step_cases,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default=",".join(factories))
    parser.add_argument("--cpu_time", action="store_true", help="use CPU time, on a busy machine")
    args, _ = parser.parse_known_args()  # `python -m benchmarks` also passes --data and --peers.
    read_clock = time.process_time if args.cpu_time else time.perf_counter

    def measure_seconds(function: Callable[[], Any]) -> float:
        start_time = read_clock()
        jax.block_until_ready(function())
        return read_clock() - start_time

    print("| Call | Time | Baseline |\n|---|--:|--:|")
    for name in args.parts.split(","):
        for label, functions in factories[name]().items():
            timings = [min(measure_seconds(function) for _ in range(5)) for function in functions]
            cells = " | ".join(f"{1e3 * seconds:.1f} ms" for seconds in timings)
            print(f"| {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
