"""Creates the ASGI application that `saljax serve` runs."""

import importlib.util
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from saljax.registry import DEFAULT_MODEL
from saljax.server import limits
from saljax_common.errors import UsageError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from saljax_common.inference.model import Model


def check_server_extra() -> None:
    """Raises `UsageError`, with the command to run, if the extra `server` is not installed."""
    if not all(map(importlib.util.find_spec, ("fastapi", "python_multipart", "uvicorn"))):
        raise UsageError("the server needs FastAPI and uvicorn: pip install 'saljax[server]'.")


def create_app(
    model: "Model | str | os.PathLike[str]" = DEFAULT_MODEL,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    queue_size: int = limits.DEFAULT_QUEUE_SIZE,
    max_upload_mb: float = limits.DEFAULT_MAX_UPLOAD_MB,
    cors_origins: str | Sequence[str] = (),
    allowed_hosts: str | Sequence[str] = limits.LOOPBACK_HOSTS,
    warm_up: bool = True,
) -> "FastAPI":
    """Creates the ASGI application of `saljax serve`, to run or to mount in another application.

    Args:
        model: A loaded model, a bundled model's name, a model directory or a workdir.
        batch_size: The maximum number of images in a device batch. Defaults to a size for the
            accelerators, or to 1 on a CPU, which runs several images concurrently instead.
        workers: The number of threads for each host step. Defaults to twice the usable cores.
        queue_size: The maximum number of uploaded requests that are waiting or running.
        max_upload_mb: The maximum size of a request body, in MiB.
        cors_origins: The origins whose pages may call the API, such as `https://example.com`,
            or `*` for all.
        allowed_hosts: The accepted names in the Host header, without ports, or `*` for all.
        warm_up: Whether to compile every network now, instead of in the first requests.

    Returns:
        The application, with `POST /api/predict`, `GET /healthz`, `/docs` and the page at `/`.

    Raises:
        UsageError: If an argument is invalid, or the extra `server` is not installed.
    """
    check_server_extra()
    from saljax.loading import Model, load
    from saljax.server.predictor import Predictor
    from saljax.server.routes import build_app

    for name, value in (("queue_size", queue_size), ("max_upload_mb", max_upload_mb)):
        if not value > 0:
            raise UsageError(f"{name} must be positive, got {value}.")
    origins = _parse_names(
        cors_origins,
        r"[a-z][\w+.-]*://[^/*\s]+",
        "cors_origins must be * or origins such as https://example.com",
    )
    hosts = _parse_names(
        allowed_hosts,
        r"(\*\.)?[\w.-]+|\[[\w:.%]+\]",
        "allowed_hosts must be * or names without a port, such as example.com",
    )
    model = model if isinstance(model, Model) else load(model)
    predictor = Predictor(model, batch_size, workers)
    if warm_up:
        predictor.warm_up()
    return build_app(predictor, model.name, queue_size, max_upload_mb, origins, hosts)


def _parse_names(names: str | Sequence[str], pattern: str, requirement: str) -> list[str]:
    """Returns `names` in lowercase without a final slash. Each must be `*` or match `pattern`."""
    names = [name.lower().rstrip("/") for name in ([names] if isinstance(names, str) else names)]
    for name in names:
        if name != "*" and not re.fullmatch(pattern, name):
            raise UsageError(f"{requirement}, got {name!r}.")
    return names
