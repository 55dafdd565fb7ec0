import ast
import io
import tokenize
from pathlib import Path

import numpy as np
import pytest

from saljax_common import hashing
from saljax_common.datasets import listing
from saljax_common.inference.network_stage import hash_params

ROOT = Path(__file__).parents[2]


def test_digests_match_stored_values(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    expected = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert hashing.hash_bytes(b"abc") == expected
    assert hashing.hash_chunks([b"a", memoryview(b"bc")]) == expected
    assert hashing.hash_file(tmp_path / "a") == expected
    assert hash_params({"b": np.uint8([99]), "a": np.uint8([97, 98])}) == expected[:16]
    assert hashing.hash_values("é", 1, None) == "469d2a370dcf3c7c9fd2c442090c5596"
    files_digest = listing.hash_files(tmp_path, ["a", "missing"] * 200)
    assert files_digest[:32] == "950242818db208e0e46ee59c94ef0ee4"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('"""Module."""\n\n# It\'s a comment.\nx = 1  # "Another.\r\n', "x = 1"),
        ('def f():\n    """A "b" # c.\n\n    D.\n    """  # noqa\n    g()', "def f():\n    g()"),
        ('X = 1\r\n"""Attribute."""\r\nY = 2\r\n', "X = 1\nY = 2"),
        ('x = "#fff", \'#\', "\\"#"', None),
        ('x = """\n# text\n"""\ny = 1', None),
        ('f(\n    """text""",\n    """text"""\n)', None),
    ],
)
def test_strip_comments_preserves_code_and_strings(source, expected):
    assert hashing.strip_comments(source.encode()).decode() == (expected or source)


def test_strip_comments_agrees_with_the_parser_on_the_whole_project():
    packages = ("saljax", "common", "bsfe_jax", "deepshallow_jax")
    paths = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert len(paths) > 100
    for path in paths:
        source = path.read_text()
        lines, tree = source.encode().splitlines(), ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
                start, end = node.lineno - 1, node.end_lineno
                lines[start:end] = [b""] * (end - start)
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                row = token.start[0] - 1
                lines[row] = lines[row].removesuffix(token.string.encode())
        expected = [line.rstrip() for line in lines if line.strip()]
        assert hashing.strip_comments(source.encode()).splitlines() == expected, path
