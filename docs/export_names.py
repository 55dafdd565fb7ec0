"""An MkDocs hook that expands `<!-- exports: MODULE -->` to one entry per name in its `__all__`.

The packages compute `__all__` at import time from `__init__.pyi`, so mkdocstrings cannot read it.
"""

import importlib
import inspect
import re
from typing import Any

import saljax_common


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Returns the page's Markdown, with mkdocstrings directives in place of each placeholder."""
    return re.sub(r"<!-- exports: (\S+) -->", lambda match: _format_entries(match[1]), markdown)


def _format_entries(module_name: str) -> str:
    module = importlib.import_module(module_name)
    names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    return "\n\n".join(_format_entry(module_name, name) for name in sorted(names, key=str.lower))


def _format_entry(module_name: str, name: str) -> str:
    """Returns the directive for one name, under the heading by which users import it."""
    public_path = f"{module_name}.{name}"
    if module_name == "saljax" and name in saljax_common.__all__:
        options = f'{{heading: "{public_path}", toc_label: "{name}"}}'
        return f"::: saljax_common.{name}\n    options: {options}"
    return f"::: {public_path}"
