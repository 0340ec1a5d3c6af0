"""The page, in Chromium. The tests share one tab, as loading Plotly costs more than any of them."""

import json
import shlex
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from benchmarks.browser import CHROMIUM, SETTLED, chromium
from shardwright.files.display import format_seconds

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")

PATIENCE_MS = 120_000
JOB = {"model": "gpt2", "gpu": "h100", "gpus": "4", "global_batch": "8", "seq_len": "512"}
NARROW = {"cp": "1", "micro_batch": "1", "schedule": "1f1b", "recompute": "none"}
"""Keeps the searches short."""
LAUNCH = """torchrun --nproc_per_node 4 pretrain_gpt.py --num-layers 4 --hidden-size 256 \\
  --num-attention-heads 4 --seq-length 512 --max-position-embeddings 512 --vocab-size 1024 \\
  --micro-batch-size 1 --global-batch-size 8 --tensor-model-parallel-size 2 --bf16
"""


@pytest.fixture(scope="module")
def tab(server):
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as browser:
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.set_default_timeout(PATIENCE_MS)
        page, faults = context.new_page(), []

        def requested(request):
            if not request.url.startswith(f"{server.origin}/") or request.headers.get("referer"):
                faults.append(request)

        page.on("request", requested)
        page.on("console", lambda m: m.type in ("error", "warning") and faults.append(m.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.goto(server.address)
        page.wait_for_selector("main[data-state=ready]")
        yield page, faults, (page.url, page.inner_text("#answer"))


@pytest.fixture
def page(tab):
    """No request may leave the server or have a referrer, and the console must stay clean."""
    page, faults, _ = tab
    yield page
    found, faults[:] = list(faults), []
    assert found == []


def settle(page):
    page.wait_for_selector(SETTLED)


def visit(page, **entries):
    """As a link does, without loading the page again."""
    page.wait_for_selector("main:not([data-state=busy])")
    link = urlencode({"mode": "plan", **JOB, **NARROW, "view": "launch", **entries})
    follow = """(link) => new Promise((done) => {
        addEventListener("hashchange", () => done(), { once: true });
        location.hash = link + "&pick=";
    })"""
    page.evaluate(follow, link)
    settle(page)


def enter(page, name, text):
    page.fill(f"#control-{name}", text)
    page.press(f"#control-{name}", "Enter")


def flags(**changes):
    fields = JOB | NARROW | changes
    model = fields.pop("model")
    return " ".join([model, *(f"--{k.replace('_', '-')} {v}" for k, v in fields.items())])


def figures(page):
    return page.locator("#figures dd").all_inner_texts()


def figures_of(plan):
    speed = [f"{plan['tokens_per_s_per_gpu']:,.0f}", f"{plan['mfu']:.1%}"]
    return [format_seconds(plan["step_time_s"]), *speed]


def traces(page, chart):
    return {
        each["name"]: each
        for each in page.evaluate(f"document.getElementById('{chart}').data")
        if "name" in each
    }


def test_the_first_screen_has_an_answer_and_the_address_loses_its_token(tab):
    address, answer = tab[2]
    for words in ("Fits: ", "a step, likely", "The range rests on"):
        assert words in answer
    assert "token" not in address
    assert "model=llama-3.1-70b" in address


def test_after_a_change_of_gpu_count_every_figure_is_the_commands(page, run):
    visit(page, pp="2")
    enter(page, "gpus", "8")
    page.click("#tab-overview")
    settle(page)
    found = run("plan", flags(gpus=8, pp=2), "--json").json
    plan = found["recommended"]

    expect(page.locator("#title")).to_contain_text("8 × h100")
    assert figures(page)[:3] == figures_of(plan)
    memory = traces(page, "memory-chart")
    for category in ("weights", "activations"):
        assert memory[category]["y"] == [stage[category] for stage in plan["memory_by_stage_gib"]]
    compute_s = format_seconds(plan["time_breakdown_s"]["compute"])
    expect(page.locator("#time-parts li", has_text="compute")).to_contain_text(compute_s)
    points = traces(page, "frontier-chart")
    steps_s = [each["step_time_s"] for each in found["plans"]]
    assert points["ranked"]["y"][: len(steps_s)] == steps_s
    assert min(points["fastest with this recipe"]["y"]) == steps_s[0]
    for step_s in steps_s:
        assert format_seconds(step_s) in page.inner_text("#ranking")


def test_the_timeline_zooms_by_button_key_and_drag(page):
    visit(page, pp="4", view="timeline")
    chart = page.locator("#timeline-chart")

    def width_s():
        settle(page)
        low, high = chart.evaluate("(chart) => chart.layout.xaxis.range")
        return high - low

    whole_s = width_s()
    assert format_seconds(whole_s) == figures(page)[0]
    page.get_by_role("button", name="One pass").click()
    assert width_s() < whole_s / 8  # a rank runs 16 passes
    chart.press("0")
    chart.press("+")
    assert width_s() == pytest.approx(whole_s / 3)
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 60, steps=2)
    page.mouse.up()
    assert width_s() < whole_s / 12


def test_the_keyboard_alone_changes_the_job_and_the_view(page):
    visit(page, view="compare")
    page.focus("#control-gpu")
    for key in ("Tab", "ArrowUp"):
        page.keyboard.press(key)
    expect(page.locator("#title")).to_contain_text("8 × h100")
    page.focus("#pin")
    for key in ("Shift+Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#launch")).to_contain_text("--gpus 8")
    expect(page.locator("#tab-launch")).to_be_focused()


def test_a_pinned_layout_is_compared_and_a_reloaded_link_restores_both(page, run):
    visit(page)
    pinned = page.inner_text("#caption")
    page.click("#pin")
    page.locator("#ranking input:checked").press("ArrowDown")
    settle(page)
    picked, comparison = page.inner_text("#caption"), page.inner_text("#compare")
    assert picked != pinned
    assert f"A: gpt2 on 4 × h100, {pinned}" in comparison
    assert f"B: gpt2 on 4 × h100, {picked}" in comparison

    page.reload()
    settle(page)
    assert (page.inner_text("#caption"), page.inner_text("#compare")) == (picked, comparison)
    expect(page.locator("#control-gpus")).to_have_value("4")


def test_a_pasted_launch_is_checked_as_the_command_checks_it(page, run, tmp_path):
    visit(page)
    page.get_by_text("Check a launch").click()
    expect(page.locator("#problem-files")).to_contain_text("no launch yet")
    page.evaluate("(text) => navigator.clipboard.writeText(text)", LAUNCH)
    page.locator("#launch-texts textarea").press("ControlOrMeta+V")
    expect(page.locator("#verdict")).to_contain_text("your launch")
    settle(page)

    (tmp_path / "train.sh").write_text(LAUNCH)
    checked = run("check", tmp_path / "train.sh", "--gpu h100 --json").json
    assert figures(page)[:3] == figures_of(checked)
    assert checked["suggestions"][0]["edits"][0].replace("`", "") in page.inner_text("#advice")


def test_a_launch_that_replaces_the_example_keeps_its_own_gpu_count(page):
    visit(page)
    page.get_by_role("button", name="A launch file").click()
    expect(page.locator("#control-gpus")).to_have_value("1")
    page.evaluate("(text) => navigator.clipboard.writeText(text)", LAUNCH)
    page.locator("#launch-texts textarea").press("ControlOrMeta+A")
    page.locator("#launch-texts textarea").press("ControlOrMeta+V")
    expect(page.locator("#title")).to_contain_text("4 × a100")
    settle(page)
    expect(page.locator("#control-gpus")).to_have_value("")

    # The message names tp first, but only gpus overrides the file.
    page.evaluate("location.hash += '&gpus=3'")
    expect(page.locator("#problem-gpus")).to_contain_text("must divide")


def test_the_copied_command_gives_the_pages_answer(page, run):
    visit(page, tp_overlap="true", tp="1,2")
    page.get_by_role("button", name="Copy: The command").click()
    expect(page.get_by_role("button", name="Copy: The command")).to_have_text("Copied")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert figures(page)[:3] == figures_of(run(*command[1:], "--json").json["recommended"])
    expect(page.locator("#launch")).to_contain_text("pretrain_gpt.py")


def test_a_cell_of_the_map_plans_its_job(page):
    visit(page, view="fits", gpus="1", memory_gib="12", seq_len="8192", global_batch="1")
    assert page.locator("#fits tr:last-child .does_not_fit").count() == 3
    cell = page.locator("#fits button.fits").first
    speed = cell.inner_text()
    cell.click()
    page.click("#tab-launch")
    settle(page)
    expect(page.locator("#control-seq_len")).to_have_value("2048")
    assert figures(page)[1] == speed


def test_bad_input_has_the_librarys_message_beside_its_control(page, run):
    visit(page)
    page.fill("#why-pins", "tp=5")
    page.press("#why-pins", "Enter")
    expect(page.locator("#why-answer")).to_contain_text("tp must divide")
    page.fill("#why-pins", "")

    for name, text in (("gpus", "0"), ("gpu", "h1OO"), ("precision", "fp9")):
        enter(page, name, text)
        message = run("plan", flags(**{name: text})).err.removeprefix("error: ")
        expect(page.locator(f"#problem-{name}")).to_have_text(message)
        expect(page.locator(f"#control-{name}")).to_have_attribute("aria-invalid", "true")
        enter(page, name, JOB.get(name, ""))
    settle(page)
    assert page.locator("#job .problem:not(:empty)").count() == 0


def test_names_stay_text(page, config):
    name = "<script>alert(1)</script><b>x</b>"
    gpu = {"file:mine.toml": f'base = "h100"\nname = {json.dumps(name)}\ngpus_per_node = 1'}
    visit(page, gpu="mine.toml:2+a100:2", gpus_per_node="2", pp="2", view="timeline", **gpu)
    assert name in page.inner_text("#title")
    assert name in page.text_content("#timeline-chart")

    dropped = {"name": "<img src=x onerror=alert(1)>.json", "mimeType": "application/json"}
    page.set_input_files("#file-picker", dropped | {"buffer": config.encode()})
    expect(page.locator("#title")).to_contain_text("<img src=x onerror=alert(1)> (")
    enter(page, "model", name)
    expect(page.locator("#problem-model")).to_contain_text(name)
    assert page.locator("main script, main b, main img, #job script, #job b").count() == 0


def test_a_burst_of_changes_ends_on_the_last_ones_answer(page, run):
    visit(page)
    burst = """async () => {
        const input = document.getElementById("control-seq_len");
        for (let change = 1; change <= 200; change++) {
            input.value = 4 * change;
            input.dispatchEvent(new Event("change"));
            await new Promise((next) => setTimeout(next));  // so that each is sent
        }
    }"""
    page.evaluate(burst)
    settle(page)
    assert figures(page)[:3] == figures_of(
        run("plan", flags(seq_len=800), "--json").json["recommended"]
    )
    assert "seq_len=800" in page.url


def test_it_fits_a_narrow_window_and_follows_the_dark_scheme(page):
    visit(page, view="overview")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#glance")).to_be_in_viewport()
    assert page.evaluate(background) != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 720})
