"""The server's default limits. This module imports nothing, so that `--help` is fast."""

DEFAULT_QUEUE_SIZE = 64
DEFAULT_MAX_UPLOAD_MB = 64
BYTES_PER_MB = 2**20
UPLOAD_TIMEOUT_SECONDS = 30
"""The maximum interval between two chunks of a request body."""
RETRY_AFTER_SECONDS = 1
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
