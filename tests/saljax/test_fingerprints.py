from pathlib import Path

import pytest

from saljax.fingerprints import hash_source_code
from saljax_common import hashing


@pytest.mark.parametrize("name", ["ncut.py", "vit.py", "formulas.py", "fingerprints.py"])
def test_code_digest_depends_on_code_but_not_on_comments_or_docstrings(monkeypatch, name):
    original, read_bytes = hash_source_code(), Path.read_bytes
    monkeypatch.setattr(hashing, "hash_source_directory", hashing.hash_source_directory.__wrapped__)

    def get_edited_digest(old, new):
        def read_edited_bytes(path):
            content = read_bytes(path)
            return content.replace(old, new, 1) if path.name == name else content

        monkeypatch.setattr(Path, "read_bytes", read_edited_bytes)
        return hash_source_code.__wrapped__()

    assert get_edited_digest(b'"""', b'"""An edited\ndocstring. ') == original
    assert get_edited_digest(b"\ndef ", b"\n\n# A new comment.\ndef ") == original
    assert get_edited_digest(b"\ndef ", b"\ndef renamed_") != original
