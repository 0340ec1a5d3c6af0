import pytest

from shardwright import InputError
from shardwright.files.envelope import load_document, save_document
from shardwright.files.tables import read_table
from shardwright.files.text import MAX_FILE_BYTES, read_text, replacing


@pytest.mark.parametrize(
    "text",
    [
        "seq_len,step_time_s\n4096,1.5\n",
        "\ufeffSeq Len , STEP_TIME_S\r\n 4096 , 1.5\r\n",
        "seq_len;step_time_s\n4.096;1,5\n",
        'seq_len,step_time_s\n"4,096",1.5\n',
        "My runs, May\n\nseq_len\tstep_time_s\t\n\n\t\t\n4096\t1.5\t\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "runs.csv").write_text(text, newline="")
    table = read_table(tmp_path / "runs.csv", ["seq_len", "step_time_s"])
    assert [[table.number(cell) for cell in row.values()] for row in table.rows] == [[4096, 1.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,c\n1,2", "lacks the columns b"),
        (b"a,b,B\n1,2,3", "the column 'b' twice"),
        (b"a,b\n1,2,5", "line 2: 3 cells under 2 columns"),
        ("a,b".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, content, message):
    (tmp_path / "runs.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "runs.csv", ["a", "b"])


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 128 MiB"):
        read_text(tmp_path / "huge")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("ne")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_envelope_checks_kind_and_version(tmp_path):
    path = tmp_path / "saved.json"
    save_document(path, "a", {"x": 1})
    assert load_document(path, "a", "b") == ("a", {"x": 1})
    with pytest.raises(InputError, match="has kind 'a'"):
        load_document(path, "b")
    path.write_text('{"format_version": 99, "kind": "a"}')
    with pytest.raises(InputError, match="Upgrade Shardwright"):
        load_document(path, "a")
