import itertools
import pickle
import random
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shardwright import (
    Calibration,
    InputError,
    load_graph,
    load_hardware,
    load_model,
    simulate,
    simulate_many,
)
from shardwright.planners.layouts import many
from shardwright.planners.layouts.pricing.evaluation import evaluate
from shardwright.planners.layouts.request import Request

JOB = {"gpu": "h100", "gpus": 16, "global_batch": 32, "seq_len": 2048}
PRICES = {"tokens": 1e12, "gpu_hour_price": 2}
FIGURES = ("step_time_s", "mfu", "peak_memory_gib", "fits", "tight", "days", "cost")


@pytest.mark.parametrize("model", ["llama-3.1-8b", "mixtral-8x7b"])
def test_each_row_is_what_simulate_gives(model):
    axes = {"tp": [1, 2, 3], "pp": [1, 4], "ep": [1, 2], "virtual_stages": [1, 2]}
    axes["recompute"] = ["none", "Full"]
    layouts = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    columns = {name: [layout[name] for layout in layouts] for name in axes}
    rows = simulate_many(model, columns, **JOB, **PRICES)
    assert 0 < np.count_nonzero(rows["error"]) < len(layouts)
    for index, layout in enumerate(layouts):
        if reason := rows["error"][index]:
            with pytest.raises(InputError) as refused:
                simulate(model, **layout, **JOB)
            assert str(refused.value).startswith(reason)
            assert np.isnan(rows["step_time_s"][index]) and not rows["fits"][index]
        else:
            plan = simulate(model, **layout, **JOB, **PRICES)
            assert [rows[name][index] for name in FIGURES] == [getattr(plan, n) for n in FIGURES]


def test_rows_do_not_depend_on_their_neighbours_or_the_threads(monkeypatch):
    job = JOB | {"seq_len": np.arange(40, 0, -1) * 256, "pp": 4, "zero_stage": [0, 1, 2, 3] * 10}
    together = simulate_many("llama-3.1-8b", threads=2, **job)
    for rows_at_once in (1, 3, 7):  # each fills another number of vector lanes
        monkeypatch.setattr(many, "_ROWS_AT_ONCE", rows_at_once)
        np.testing.assert_equal(simulate_many("llama-3.1-8b", threads=1, **job), together)


def test_a_feature_that_the_default_framework_lacks_is_priced_with_a_note():
    rows = simulate_many("llama-3.1-8b", pp=2, schedule=["1f1b", "gpipe"], **JOB)
    assert list(rows["error"]) == ["", ""]
    assert rows["note"][0] == "" and "Megatron-LM runs schedule" in rows["note"][1]


def alone(model, row):
    """The plain code's plan for a row, with its edits made by hand."""
    row = {name: value for name, value in row.items() if value is not None}
    model, gpu = load_model(row.pop("model", model)), load_hardware(row.pop("gpu"))
    own = {name: row.pop(name) for name in list(row) if name in SHAPE}
    if "experts" in row:
        routed = {"count": row.pop("experts"), "top_k": row.pop("top_k"), "ffn": row.pop("moe_ffn")}
        own["experts"] = model.experts.replace(**routed)
    row["gpu"] = gpu.replace(**{name: row.pop(name) for name in CHIPS if name in row})
    return Request.fresh(model.replace(**own)).changed(row).price()


def assert_as_simulate(model, columns, rows, shared, every=1):
    for at in range(0, len(rows["error"]), every):
        row = shared | {name: column[at] for name, column in columns.items()}
        if reason := rows["error"][at]:
            with pytest.raises(InputError) as refused:
                alone(model, row)
            assert str(refused.value).startswith(reason)
            assert np.isnan(rows["step_time_s"][at]) and not rows["fits"][at]
        else:
            plan = alone(model, row)
            names = [name for name in (*FIGURES, "verdict", "parameters") if name in rows]
            assert [rows[name][at] for name in names] == [getattr(plan, n) for n in names], row
            assert rows["dp"][at] == plan.layout.dp


def drawn(count, **choices):
    rng = random.Random(0)
    return {name: rng.choices(list(values), k=count) for name, values in choices.items()}


SHAPE = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab", "tied_embeddings")
SIZES = {"layers": range(4, 40), "hidden": range(512, 8192, 128), "vocab": range(1000, 99999)}
DENSE = SIZES | {"heads": [32, 16, 18, 9], "kv_heads": [2], "ffn": range(0, 9000, 256)}
CHIPS = {"hbm_gb_per_s": range(900, 5000), "bf16_tflops": np.linspace(200, 2000, 77).tolist()}
ROUTED = SIZES | {"experts": [8, 64], "top_k": [2, 4, 9], "moe_ffn": range(256, 4096, 256)}
SETTINGS = {"network_gbps": range(25, 800), "memory_gib": [16, 80], "goodput": [0.5, 0.9]}


@pytest.mark.parametrize(
    ("model", "choices", "shared"),
    [
        ("llama-3.1-8b", DENSE, {"tp": 4, "pp": 2, "recompute_layers": 1}),
        ("mixtral-8x7b", ROUTED, {"tp": 2, "ep": 2, "pp": 2, "virtual_stages": 2}),
        ("gpt2", CHIPS | SETTINGS | {"pp": [2, 4], "seq_len": [512, 1024]}, PRICES),
        ("llama-3.2-1b", {"lora_rank": range(1, 200)}, {"offload": "weights"}),
    ],
)
def test_many_jobs_share_a_few_tapes_and_equal_simulate(model, choices, shared, monkeypatch):
    columns, plain = drawn(600, **choices), []
    shared = {name: value for name, value in (JOB | shared).items() if name not in columns}
    monkeypatch.setattr(many, "evaluate", lambda *given: plain.append(1) or evaluate(*given))
    rows = simulate_many(model, columns, threads=2, **shared)
    assert len(plain) <= 10 and np.count_nonzero(rows["error"]) < 400
    assert_as_simulate(model, columns, rows, shared, every=25)


def test_a_later_table_takes_the_tapes_only_of_one_like_it(monkeypatch):
    simulate_many("gpt2", hidden=np.arange(12, 40) * 64, **JOB)
    columns = {"hidden": [4096, 6144]}
    for other in ({"ffn": 64}, {"seq_len": 512}, {"gpu": "a100"}, {"precision": "fp32"}):
        assert_as_simulate(
            "gpt2", columns, simulate_many("gpt2", columns, **JOB | other), JOB | other
        )
    monkeypatch.setattr(many, "evaluate", None)
    assert_as_simulate("gpt2", columns, simulate_many("gpt2", columns, **JOB), JOB)


def test_names_and_empty_cells_may_differ_by_row():
    columns = {
        "model": ["gpt2", "gpt2", "llama-3.2-1b", "llama-3.2-1b", "gpt2", "gpt9"],
        "gpu": ["h100", "a100", "h100", "h100", "h100", "h100"],
        "precision": ["fp8", "fp8", None, "bf16", None, None],
        "lora_targets": [None, None, ["q", "v"], None, None, None],
        "tied_embeddings": [False, None, None, None, None, None],
        "pp": [2, None, None, 2, 2, 1],
        "layers_per_stage": [(5, 7), None, None, (7, 9), None, None],
        "dp": [8, None, 16, None, 4, None],
        "mean_seq_len": [None, None, 100.5, 4000, None, None],
    }
    shared = {"gpus": 16, "global_batch": 32, "seq_len": 1024}
    rows = simulate_many(layouts=columns, **shared)
    assert [bool(reason) for reason in rows["error"]] == [False, True, False, True, True, True]
    assert_as_simulate(None, columns, rows, shared)


def test_a_bad_cell_spoils_only_its_row():
    columns = {
        "tp": [1, 0, 1.5, "x", 1, 1, 1],
        "schedule": ["1f1b"] * 4 + ["gpip", "1f1b", "1f1b"],
        "hidden": [512] * 5 + [-1, 512],
        "experts": [None] * 6 + [8],
    }
    rows = simulate_many("gpt2", columns, **JOB)
    reasons = ("^$", "tp is 0", "whole", "numbers", "'gpipe'", "hidden is -1", "has no experts")
    assert all(map(re.search, reasons, rows["error"])), rows["error"]
    assert rows["fits"].tolist() == [True] + [False] * 6


TABLE = {"run": ["a", "b", "c"], "layers": [2, None, 6], "tp": [1, 2, 5], "mfu": [0.3, 0.4, 0.5]}


@pytest.mark.parametrize("kind", ["dict", "pandas", "nullable", "arrow"])
def test_a_table_comes_back_as_its_own_kind_with_its_other_columns(kind):
    table = {
        "dict": lambda: TABLE,
        "pandas": lambda: pd.DataFrame(TABLE, index=[7, 7, 3]),
        "nullable": lambda: pd.DataFrame(TABLE).convert_dtypes(),
        "arrow": lambda: pa.table(TABLE),
    }[kind]()
    found = simulate_many("gpt2", table, **JOB)
    assert type(found) is type(table)
    if kind == "pandas":
        assert found.index.tolist() == [7, 7, 3] and list(table) == list(TABLE)
    rows = found.to_pydict() if kind == "arrow" else {name: list(found[name]) for name in found}
    first = ["run", *["layers", "tp"] * (kind != "dict"), "given_mfu", "dp"]
    assert list(rows)[: len(first)] == first
    assert (rows["run"], rows["given_mfu"]) == (TABLE["run"], TABLE["mfu"])
    assert rows["note"] == ["", "", ""]
    assert_as_simulate("gpt2", {name: TABLE[name] for name in ("layers", "tp")}, rows, JOB)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("micro_bach", "Did you mean 'micro_batch'?"),
        ("hidden_size", "Did you mean 'hidden'?"),
        ("num_layers", "Did you mean 'layers'?"),
        ("qk_norm", "change that in the model."),
        ("seq_len", "as seq_len is given as a keyword."),
    ],
)
def test_an_unused_column_that_looks_like_a_setting_gets_a_note(name, note):
    rows = simulate_many("gpt2", {name: [2, 2], "comment": ["", ""]}, **JOB)
    assert rows["note"][1].startswith(f"The column {name} is not used")
    assert rows["note"][1].endswith(note)
    assert rows["step_time_s"].tolist() == [simulate("gpt2", **JOB).step_time_s] * 2


def test_the_result_of_a_dict_of_layouts_can_be_joined_to_it():
    layouts = {"tp": [1, 2], "pp": 2, "cp": [1, 1, 1]}
    rows = simulate_many("gpt2", layouts, cp=2, **JOB)  # the keyword wins
    assert rows["dp"].tolist() == [4, 2] and not rows.keys() & layouts.keys()


@pytest.mark.parametrize("index", [None, [2, 0, 3, 1], list("abcd")])
def test_a_frame_of_layouts_alone_gives_a_frame_that_reads_as_the_first_releases_dict(index):
    layouts = {"tp": [1, 2, 4, 5], "pp": [2, 1, 2, 1]}
    jobs, arrays = pd.DataFrame(layouts, index=index), simulate_many("gpt2", layouts, **JOB)
    rows = simulate_many("gpt2", jobs, **JOB)
    uses = [
        lambda r: [r["dp"][0], r["dp"][-1], r["error"][3], (2 * r["dp"])[1]],
        lambda r: r["dp"][np.argsort(r["step_time_s"])],
        lambda r: r["dp"][np.nanargmin(r["step_time_s"])],
        lambda r: r["dp"][r["fits"]][1],
        lambda r: [*r["dp"][1:3], *r["dp"][[3, 0]]],
        lambda r: r["mfu"].reshape(2, 2),
        lambda r: r["dp"][:, None],
        lambda r: ["" in r["error"], "dp" in r, "tp" in r],
        lambda r: [list(r), list(r.keys()), list(r | {}), list({} | r)],
        lambda r: [column[0] for column in r.values()][:3],
        lambda r: jobs.assign(**r)["mfu"],
        lambda r: jobs.join(pd.DataFrame(r, index=jobs.index))["mfu"],
        lambda r: pa.table(r)["dp"],
    ]
    for use in uses:
        np.testing.assert_array_equal(np.asarray(use(rows)), np.asarray(use(arrays)))

    plain = pd.DataFrame(arrays, index=jobs.index)
    for use in (
        lambda r: jobs.join(r).sort_values("mfu"),
        lambda r: r[r.fits].query("dp > 2").nsmallest(2, "step_time_s"),
        lambda r: r.groupby("fits")[["mfu"]].max(),
        lambda r: r.loc[[r["mfu"].idxmax()]].describe(),
        lambda r: r["dp"].sort_values().to_frame(),
    ):
        pd.testing.assert_frame_equal(use(rows), use(plain))
    assert (str(rows), rows.to_csv()) == (str(plain), plain.to_csv())
    assert pickle.loads(pickle.dumps(rows)).equals(plain)


@pytest.mark.parametrize("table", [dict, pd.DataFrame])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tp": [1, 0]}, r"tp\[1\] is 0"),
        ({"tp": [1.5]}, "whole number"),
        ({"schedule": ["gpip"]}, "Did you mean 'gpipe'"),
    ],
)
def test_among_layouts_alone_a_malformed_cell_is_refused(table, columns, message):
    with pytest.raises(InputError, match=message):
        simulate_many("gpt2", table(columns), **JOB)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("name", ["nvlink_efficiency", "own_copy_share"])
def test_a_column_holds_over_a_calibration(rows, name):
    """Forty rows are priced on a tape."""
    figures, measured = np.linspace(0.3, 0.9, rows), {"nvlink_efficiency": 0.5}
    calibration = Calibration(gpu="h100", hardware=measured)
    job = JOB | {"gpu": "h100", "gpus": 8, "tp": 4, "sequence_parallel": False}
    found = simulate_many("gpt2", {name: figures}, **job, calibration=calibration)["step_time_s"]
    for at in (0, -1):
        stated = calibration.replace(hardware=measured | {name: figures[at]})
        assert found[at] == simulate("gpt2", **job, calibration=stated).step_time_s
    assert found[0] != found[-1]


@pytest.mark.parametrize(
    "tp",
    [
        pd.array([None, 2]),
        pd.Categorical([None, 2]),
        pd.Series([None, 2], index=["b", "a"], dtype="int8[pyarrow]"),
        pa.chunked_array([[None], [2]], pa.int8()),
        [pd.NA, np.array(2)],
        [np.float32("nan"), 2],
    ],
)
def test_a_column_may_be_any_array_with_empty_cells(tp):
    assert simulate_many("gpt2", tp=tp, **JOB)["dp"].tolist() == [16, 8]


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_headers_and_blanks_as_a_spreadsheet_has_them(table):
    rows = simulate_many("gpt2", table({"TP": [2, 4], "Recompute ": ["", "full"]}), **JOB)
    plans = [simulate("gpt2", tp=2, **JOB), simulate("gpt2", tp=4, recompute="full", **JOB)]
    assert np.array(rows["step_time_s"]).tolist() == [plan.step_time_s for plan in plans]
    assert np.array(rows["TP"]).tolist() == [2, 4]


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_table_without_rows_gives_one_with_the_usual_columns(table):
    jobs = table({"tp": [0], "hidden": [64], "precision": ["bf16"]})
    invalid, empty = (simulate_many("gpt2", own, **JOB, **PRICES) for own in (jobs, jobs[:0]))
    assert len(empty) == 0 and empty.shape[1] == invalid.shape[1]
    assert len(empty["cost"]) == 0 and np.isnan(np.array(invalid["cost"])).all()


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_result_can_be_priced_again(table):
    """It has columns dp and host_memory_gib, which are also settings."""
    job = JOB | {"offload": "optimizer", "framework": "deepspeed"}
    jobs = table({"host_memory_gib": [0.1, 500.0]})
    again = simulate_many("gpt2", simulate_many("gpt2", jobs, **job), **job | {"gpus": 8})
    assert again.equals(simulate_many("gpt2", jobs, **job | {"gpus": 8}))
    assert np.array(again["fits"]).tolist() == [False, True]


def test_a_row_that_the_core_refuses_does_not_spoil_the_others_on_its_tape():
    columns = {"memory_gib": [*range(20, 40), 1e300]}
    rows = simulate_many("gpt2", columns, **JOB)
    assert [bool(reason) for reason in rows["error"]] == [False] * 20 + [True]
    assert rows["step_time_s"][0] == simulate("gpt2", memory_gib=20, **JOB).step_time_s


def test_a_figure_in_another_unit_gets_a_note():
    rows = simulate_many("gpt2", hbm_gb_per_s=[3.35, 4.8], **JOB)
    assert "If that is in TB/s, write 3350." in rows["note"][0]


def test_a_graph_runs_in_one_pass_as_it_does_alone():
    job = {"gpu": "a100", "global_batch": 64}
    times = simulate_many(load_graph("vgg16"), gpus=[2, 4], **job)["step_time_s"].tolist()
    assert times == [simulate("vgg16", gpus=gpus, **job).step_time_s for gpus in (2, 4)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"micro_bach": [1]}, "Did you mean 'micro_batch'"),
        ({"tp": [1, 2], "pp": [1, 2, 4]}, "one length"),
        ({"layouts": {"run": ["a"]}, "pp": [1, 2]}, "one length"),
        ({"layouts": pd.DataFrame({"tp": [1, 2]}), "tp": [1, 2, 4]}, "tp in the table': 2"),
        ({"layouts": {"TP": [1], "Tp": [2]}}, "both set tp"),
        ({"layouts": {"Grad Accum": [2]}}, "does not take grad_accum"),
        ({"tp": []}, "one length, above 0"),
        ({"tp": 0}, "tp is 0"),
        ({"tp": [[1]]}, "2 axes"),
        ({"tp": [1, [1, 2]]}, "2 axes"),
        ({"precision": "fp9", "hidden": [64, 128]}, "precision is 'fp9'"),
        ({"gpus": None}, "gpus is missing"),
        ({"layouts": {"grad_accum": [2]}}, "does not take grad_accum"),
        ({"layouts": [1, 2]}, "give a dict of columns"),
    ],
)
def test_what_is_wrong_for_every_row_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        simulate_many("llama-3.1-8b", **JOB | given)
