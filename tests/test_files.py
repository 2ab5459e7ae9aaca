import gzip
from itertools import product

import pytest

from dacli.errors import InputError
from dacli.files import expand_paths, find_data_files, read_text


def test_directories_and_globs_give_each_file_once_in_natural_order(tmp_path):
    directory = tmp_path / "run [2]"
    (directory / "more").mkdir(parents=True)
    for name in ("s10.csv", "s2.csv", "more/s1.csv", ".DS_Store", "~$book.xlsx"):
        (directory / name).touch()
    (directory / "more" / "loop").symlink_to(directory)
    (directory / "dead.csv").symlink_to(directory / "gone")
    (directory / "itself").symlink_to(directory / "itself")
    assert [file.name for file in expand_paths([directory, directory / "s2.csv"])] == [
        "s1.csv",
        "s2.csv",
        "s10.csv",
    ]
    assert [file.name for file in expand_paths([tmp_path / "*" / "s*.csv"])] == ["s2.csv", "s10.csv"]


def test_a_path_with_no_files_is_refused(tmp_path):
    with pytest.raises(InputError, match="empty directory"):
        expand_paths([tmp_path])
    with pytest.raises(InputError, match="matches no file"):
        expand_paths([tmp_path / "*.csv"])


def test_documents_and_earlier_runs_are_skipped_unless_named(tmp_path):
    (tmp_path / "run/clean").mkdir(parents=True)
    for name in ("a.csv", "b.json", "job.LOG", "run/summary.json", "run/config.yaml", "run/clean/c.csv"):
        (tmp_path / name).touch()

    def find_names(*paths, extra_suffixes=()):
        return [file.name for file in find_data_files([tmp_path / path for path in paths], extra_suffixes)]

    assert find_names("") == ["a.csv"]
    assert find_names("", extra_suffixes={".json"}) == ["a.csv", "b.json"]
    assert find_names("", "job.LOG") == ["a.csv", "job.LOG"]
    assert find_names("run") == ["c.csv"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_text_is_the_same_in_any_encoding(tmp_path, encoding, compress):
    texts = ["45°", "µm", "É1", "1\xa0000", "€"] + ["σ", "DA [σ]", "−11.1"] * (encoding != "cp1252")
    for text, template in product(texts, ["{}\r\n", "seed,{}\n1,10.5\n", "a;b\n" + "{0};1,5\n" * 50]):
        (tmp_path / "text").write_bytes(compress(template.format(text).encode(encoding)))
        assert read_text(tmp_path / "text") == template.format(text).replace("\r", "")
