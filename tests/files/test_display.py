import io

import pytest
from rich.console import Console

from shardwright.files.display import Section

COLUMNS = ["#", "schedule", "recompute", "step", "tok/s/GPU", "MFU", "GiB", "days", "cost"]
ROW = ["1", "interleaved ×3", "selective", "31.79 s", "1,031", "46.8%", "64.8!", "11.6", "284,646"]


def printed(section, width):
    text = io.StringIO()
    Console(file=text, width=width, color_system=None).print(section)
    return text.getvalue().splitlines()


@pytest.mark.parametrize("width", range(20, 90))
def test_a_narrow_terminal_breaks_no_cell(width):
    lines = printed(Section(columns=COLUMNS, rows=[ROW]), width)
    assert max(map(len, lines)) <= width
    assert [cell for cell in COLUMNS + ROW if not any(cell in line for line in lines)] == []


def test_prose_wraps_beside_its_number():
    lines = printed(Section(columns=["row", "problem"], rows=[["1,234", "word " * 30]]), 50)
    assert lines[2].startswith("1,234  word")
    assert " ".join(lines).count("word") == 30
