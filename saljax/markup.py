"""Formats tables as Markdown, CSV and LaTeX, and escapes users' text so that it stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

_GREEK_NAMES = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{
        letter: f"$\\{name.title() if letter.isupper() else name}$"
        for letter, name in _GREEK_NAMES.items()
    },
    "±": r"$\pm$",
    "×": r"$\times$",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, LaTeX would parse these two as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
}


def escape_unprintable(text: str) -> str:
    """Returns `text` with its unprintable characters as backslash escapes.

    A file name may contain line breaks, control characters and undecodable bytes.
    """
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def escape_markdown(text: str) -> str:
    """Returns `text` with Markdown and HTML syntax escaped, so that it renders literally."""
    text = re.sub(r"([\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", escape_unprintable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_latex(text: str) -> str:
    """Returns `text` with LaTeX syntax escaped, so that it renders literally without a package."""
    normalized_text = unicodedata.normalize("NFC", escape_unprintable(text))
    return "".join(_LATEX_ESCAPES.get(character, character) for character in normalized_text)


def escape_formula(text: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_markdown_rows(rows: Sequence[Sequence[str]], name_column_count: int) -> list[str]:
    """Formats a Markdown table.

    Args:
        rows: The escaped cells of the header, and then those of each row.
        name_column_count: The number of leading columns that are not aligned to the right.

    Returns:
        The table's lines.
    """
    header, *body = rows
    alignments = ["---"] * name_column_count + ["--:"] * (len(header) - name_column_count)
    return [f"| {' | '.join(row)} |" for row in (header, alignments, *body)]


def format_latex_row(cells: Iterable[str]) -> str:
    """Returns one line of a `tabular` environment, given its escaped `cells`."""
    return " & ".join(cells) + r" \\"


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns the CSV file of `header` and `rows`, whose text has been through `escape_formula`."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(header)
    writer.writerows(rows)
    return buffer.getvalue()
