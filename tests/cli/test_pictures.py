import pytest


@pytest.fixture
def saved(run, tmp_path):
    job = "gpt2 --gpu a100 --gpus 4 --global-batch 8 --seq-len 1024 --pp 2 --out"
    assert run("simulate", job, tmp_path / "plan.json").code == 0
    return tmp_path / "plan.json"


@pytest.mark.parametrize(
    ("picture", "name", "start"),
    [
        ("timeline", "a.PNG", b"\x89PNG"),
        ("memory", "a.svg", b"<?xml"),
        ("frontier", "a.pdf", b"%PDF"),
    ],
)
def test_plot_writes_the_format_that_the_name_gives(run, saved, picture, name, start):
    outcome = run("plot", saved, f"--picture {picture} --out", saved.with_name(name))
    assert (outcome.code, outcome.out, outcome.err) == (0, "", "")
    assert saved.with_name(name).read_bytes().startswith(start)


def test_report_writes_a_page(run, saved):
    assert run("report", saved, "--out", saved.with_name("plan.html")).code == 0
    assert "<h1>gpt2 on 4 × a100</h1>" in saved.with_name("plan.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "name", "message"),
    [
        ("plot", "plan.json", "end its name in .png, .svg or .pdf"),
        ("plot", "missing/a.png", "cannot write"),
        ("report", "plan.json", "end its name in .html"),
    ],
)
def test_a_bad_destination_is_refused_and_loses_nothing(run, saved, command, name, message):
    before = saved.read_bytes()
    outcome = run(command, saved, "--out", saved.parent / name)
    assert (outcome.code, message in outcome.err) == (2, True)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]
