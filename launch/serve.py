"""Serve predictions over HTTP, with a web page for correcting cutouts.

Usage: saljax serve [--host=127.0.0.1] [--port=7000] [FLAGS]

Example: curl -F image=@photo.jpg 'http://127.0.0.1:7000/api/predict?output=cutout' -o cutout.png
"""

import gc
import ipaddress
import logging
import signal
import socket

from absl import flags

from saljax.registry import DEFAULT_MODEL
from saljax.server import limits
from saljax.server.application import check_server_extra, create_app
from saljax_common.errors import SaljaxError, UsageError

from . import model_flags
from .arguments import parse_list_flag
from .command import Command, main

_SHUTDOWN_TIMEOUT_SECONDS = 120
_GC_THRESHOLD = 2000


def _define_flags(values: flags.FlagValues) -> None:
    help_text = "The address to listen on. 0.0.0.0 accepts other machines, without authentication."
    flags.DEFINE_string("host", "127.0.0.1", help_text, values)
    help_text = "The port to listen on, or 0 for a free one."
    flags.DEFINE_integer("port", 7000, help_text, 0, 65_535, values)
    help_text = "A bundled model's name, a model directory or a workdir."
    flags.DEFINE_string("model", DEFAULT_MODEL, help_text, values)
    help_text = "The maximum number of requests that are waiting or running. Others get 503."
    flags.DEFINE_integer("queue_size", limits.DEFAULT_QUEUE_SIZE, help_text, 1, None, values)
    help_text = "The maximum size of a request body, in MB."
    flags.DEFINE_float("max_upload_mb", limits.DEFAULT_MAX_UPLOAD_MB, help_text, flag_values=values)
    help_text = "The origins whose pages may call the API, such as https://example.com, or *."
    flags.DEFINE_multi_string("cors_origins", None, help_text, values)
    help_text = "Host header names to accept besides loopback's. Default: all if --host is public."
    flags.DEFINE_multi_string("allowed_hosts", None, help_text, values)
    help_text = "Compile every network before listening, instead of in the first requests."
    flags.DEFINE_bool("warm_up", True, help_text, values)
    model_flags.define_model_flags(values)
    del values.shard
    values["batch_size"].help = "The maximum images per batch. Default: 1 on a CPU, 64 per GPU."
    values["workers"].help = "Threads for each host step. Default: twice the usable cores."


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    if arguments:
        raise UsageError(f"expected only flags, such as --port=7000, got {arguments[0]!r}.")
    check_server_extra()
    import uvicorn

    with _bind_socket(values.host, values.port) as listener:
        address, port = listener.getsockname()[:2]
        logging.getLogger("saljax").info("Loading and compiling %s.", values.model)
        app = create_app(
            model_flags.load_model(values.model, values),
            batch_size=values.batch_size,
            workers=values.workers,
            queue_size=values.queue_size,
            max_upload_mb=values.max_upload_mb,
            cors_origins=parse_list_flag(values, "cors_origins"),
            allowed_hosts=_choose_allowed_hosts(
                values.host, address, parse_list_flag(values, "allowed_hosts")
            ),
            warm_up=values.warm_up,
        )
        # The commands rarely collect garbage, but a server must free reference cycles promptly.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        config = uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            log_level="info" if values.verbosity == "debug" else "warning",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again after its shutdown, which must not kill the process.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(config.backlog)
        print(f"Listening on http://{_format_host(address)}:{port}", flush=True)
        server.run([listener])
    return 0


def _bind_socket(host: str, port: int) -> socket.socket:
    """Binds a TCP socket without listening, so that a bad address fails before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise SaljaxError(
            f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
    return listener


def _choose_allowed_hosts(host: str, address: str, requested_hosts: list[str]) -> list[str]:
    """Returns the accepted Host names of a server whose --host `host` resolved to `address`."""
    if not requested_hosts and not ipaddress.ip_address(address).is_loopback:
        return ["*"]
    return [*limits.LOOPBACK_HOSTS, _format_host(host), _format_host(address), *requested_hosts]


def _format_host(host: str) -> str:
    """Returns `host` as it appears in a URL, where an IPv6 address has brackets."""
    return f"[{host.strip('[]')}]" if ":" in host else host


COMMAND = Command("serve", __doc__, _define_flags, _run_command, writes_files=False)

if __name__ == "__main__":
    main(COMMAND)
