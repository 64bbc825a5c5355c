import pytest

from cache.errors import HeadlabError
from cache.tables import read_csv, write_csv


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_spreadsheets_file_reads_as_the_clean_one(encoding, delimiter, tmp_path):
    text = 'My photos||\r\n||\r\nFile Name|Class|\r\na.jpg|"café, noir"|\r\n||\r\nb.jpg| thé |\r\n'
    (tmp_path / "x.csv").write_bytes(text.replace("|", delimiter).encode(encoding))
    table = read_csv(tmp_path / "x.csv", ("path", "label"))
    assert [cells[table.columns["label"]] for _, cells in table.rows] == ["café, noir", "thé"]


def test_a_quote_that_is_left_open_swallows_no_rows(tmp_path):
    (tmp_path / "x.csv").write_text('path,label,note\na,cat,"two\nlines"\nb,cat,"5 cm\nc,dog,\n')
    with pytest.raises(HeadlabError, match="line 4: a quotation mark is never closed"):
        list(read_csv(tmp_path / "x.csv", ("path", "label")).rows)


def test_text_cannot_become_a_formula_and_reads_back_unchanged(tmp_path):
    write_csv(tmp_path / "x.csv", ["path", "label"], [["@a", "=1+1"], ["b", -1.5]])
    assert (tmp_path / "x.csv").read_text().split() == ["path,label", "'@a,'=1+1", "b,-1.5"]
    rows = read_csv(tmp_path / "x.csv", ("path", "label")).rows
    assert next(rows)[1] == ["@a", "=1+1"]
