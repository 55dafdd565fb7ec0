"""Progress bars on stderr."""

import sys
from collections.abc import Iterable


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    """Shows a progress bar with the remaining time, if stderr is a terminal.

    Args:
        items: The items whose iteration advances the bar.
        total: The expected number of items.
        description: The bar's label, as plain text.

    Returns:
        An iterable over `items`.
    """
    if not sys.stderr.isatty():
        return items
    from rich import console, markup, progress

    stderr, title = console.Console(stderr=True), markup.escape(description)
    return progress.track(items, title, total, console=stderr, transient=True)
