"""A Griffe extension that renders doctests outside an `Examples:` section as code blocks."""

import re
from typing import Any

import griffe


class FenceDoctests(griffe.Extension):
    """Fences each paragraph that starts with `>>>`, which Markdown would parse as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Rewrites the docstring of `obj` in place."""
        if obj.docstring:
            pattern, replacement = r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(pattern, replacement, obj.docstring.value, flags=re.M)
