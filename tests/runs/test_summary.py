import hashlib

import pytest

from dacli.runs import summary


def test_hashes_are_complete_and_in_order_even_if_a_thread_finishes_them(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "_MAX_FOREGROUND_BYTES", 5)
    monkeypatch.setattr(summary, "_BLOCK_BYTES", 4)
    contents = {tmp_path / "b": b"abc", tmp_path / "a": b"0123456789", tmp_path / "c": b""}
    for file, content in contents.items():
        file.write_bytes(content)
    expected = [(str(file), f"sha256:{hashlib.sha256(data).hexdigest()}") for file, data in contents.items()]
    assert list(summary.InputHashes(contents).wait_for_hashes().items()) == expected
    with pytest.raises(FileNotFoundError):
        summary.InputHashes([*contents, tmp_path / "missing"]).wait_for_hashes()
