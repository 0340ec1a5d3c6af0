"""docs/api.md."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator
from types import ModuleType

import shardwright
from reference import markdown
from reference.source import Definition, Types, definitions, find, lineage

INTRODUCTION = """\
The public API is the names on this page and the [commands' flags](commands.md). Programs written
against them keep working in later releases.

- Functions take their command's flags as keywords. `**options` are the
  [settings](commands.md#settings).
- A planner's model may also be [from PyTorch](pytorch.md): a module with `example_inputs`, a
  factory or a `transformers` config.
- Results are frozen and picklable. They print as the command's tables, also in Jupyter, and give
  that text from `summary()` and the command's JSON from `to_dict()`.
- Descriptions such as `Hardware`, `Transformer` and `Layout` take their fields as keywords, and
  check them. `replace(**changes)` gives a changed copy.
- The library can be called from many threads. It prints nothing, and writes only the files that you
  ask for and two caches: Hugging Face's for configs, and the [profiler's](pytorch.md)."""

# Each heading, its page of the manual, and its names. Any other public name comes last.
GROUPS = {
    "Layouts": ("layouts.md", "plan simulate simulate_many LayoutSearch LayoutPlan Layout"),
    "Any plan": ("jobs.md", "Plan Job load_plan compare_plans PlanComparison export_plan Export"),
    "Your own launch": ("check.md", "check LaunchCheck Suggestion"),
    "Sharding and memory": (
        "sharding.md",
        "plan_sharding ShardingPlan apply_sharding accumulate clip_grad_norm_ memory_timeline "
        "MemoryTimeline",
    ),
    "Burst": ("burst.md", "plan_burst BurstPlan apply_burst"),
    "The explorer": ("explorer.md", "explore"),
    "Pictures": ("pictures.md", "plot write_report"),
    "Studies": ("sweeps.md", "run_sweep Sweep"),
    "Models": ("models.md", "load_model from_transformers Transformer Model Unit parts"),
    "Layer graphs": (
        "layer-graphs.md",
        "load_graph from_torch profile_layers LayerGraph GraphBuilder",
    ),
    "Hardware": ("hardware.md", "load_hardware Hardware"),
    "Your own measurements": (
        "calibration.md",
        "validate calibrate load_calibration Calibration measure Measurement OpTimes",
    ),
    "Cost functions and kernels": ("kernels.md", "CostModel Collective TaskGraph Timeline kernels"),
    "Errors": ("", "ShardwrightError InputError NothingFitsError"),
}

_INTRODUCED = ("Displayed", "Checked")
"""The introduction tells of these bases' members."""
_PLUMBING = """of from_row with_figures to_dict sections details legend answer_lines advice_sections
    key_figures gpu_spans placement job_of_rank fullest_gpu split_of balanced_split swapping_ranks
    applied_to with_links refusal planner digest columns"""
"""Members that the package's own rooms call on one another."""
_ONLY = {
    "Job": "model given changed gpu hardware framework recipe calibration values defaulted notes",
    "Ops": "linear elementwise norm save save_input needs tensor_exchange collective",
}
"""The rest of these is for the planners, and for the built-in parts."""
_OF_DESCRIPTIONS = ("parameters", "layers", "chain", "stage_layers", "save", "write", "cuts")
"""What is listed of a description, beside its fields."""
_PARTS_IN_FULL = ("Part", "Ops", "Parameters", "Cuts")
"""What a part of your own is written with."""


def blocks() -> Iterator[str]:
    public, types = shardwright.__all__, Types()
    groups = {
        title: (page, [name for name in names.split() if name in public])
        for title, (page, names) in GROUPS.items()
    }
    if others := set(public).difference(*(names for _, names in groups.values())):
        groups["More"] = ("", sorted(others))
    yield from ("# The Python API", INTRODUCTION)
    yield markdown.table(
        ["topic", "`shardwright.`"],
        (
            [f"[{title}]({page})" if page else title, ", ".join(map(_link, names))]
            for title, (page, names) in groups.items()
        ),
    )
    for title, (_, names) in groups.items():
        yield f"## {title}"
        for name in names:
            yield f"### `{name}`"
            if isinstance(value := getattr(shardwright, name), ModuleType):
                yield from _module(value, types)
            else:
                yield from _described(_defined(value), types)
    yield "## Types in the signatures"
    rows = ([f"`{name}`", f"`{meaning}`"] for name, meaning in sorted(types.aliases.items()))
    yield markdown.table(["name", "stands for"], rows)


def _link(name: str) -> str:
    """`plan` and `Plan` would share an anchor, so the later one is numbered."""
    is_later = name != name.lower() and name.lower() in shardwright.__all__
    is_title = name.lower() in map(str.lower, GROUPS)
    return f"[`{name}`](#{name.lower()}{'-1' * (is_later or is_title)})"


def _defined(value: object) -> Definition:
    value = inspect.unwrap(value)
    module = value.__globals__["__name__"] if inspect.isfunction(value) else value.__module__
    definition = find(module, value.__name__)
    assert definition is not None, f"{value} has no definition in {module}"
    return definition


def _module(module: ModuleType, types: Types) -> Iterator[str]:
    yield from markdown.paragraphs(inspect.getdoc(module))
    prefix = module.__name__.rpartition(".")[2]
    own = {name: find(module.__name__, name) for name in module.__all__}
    in_full = _PARTS_IN_FULL if module is shardwright.parts else own
    yield _bullets(_outline(own[name], types) for name in own if name not in in_full)
    for name in in_full:
        yield f"#### `{prefix}.{name}`"
        yield from _described(own[name], types)


def _outline(of: Definition, types: Types) -> tuple[str, str]:
    """A class's fields by name, and the first of its docstring."""
    if isinstance(of.node, ast.ClassDef):
        fields = [each.name for each in _members(of) if isinstance(each.node, ast.AnnAssign)]
        words = markdown.one_line((of.docstring or "").partition("\n\n")[0])
        return f"{of.name}({', '.join(fields)})", words
    return _member(of, types)


def _described(of: Definition, types: Types) -> Iterator[str]:
    if isinstance(of.node, ast.FunctionDef):
        yield markdown.fenced(_wrapped(of.name, *_signature(of, types)), "text")
        yield from markdown.paragraphs(of.docstring)
        return
    bases = [base.name for base in lineage(of)[:-1] if base.name in shardwright.__all__]
    yield from markdown.paragraphs(of.docstring)
    yield f"It extends {_link(bases[-1])}." if bases else ""
    members = (m._replace(name=of.name) if m.name == "__init__" else m for m in _members(of))
    yield _bullets(_member(member, types) for member in members)


def _members(of: Definition) -> list[Definition]:
    """Its own and its private bases'. What a public base has is listed there."""
    listed, told = dict[str, Definition](), set(_PLUMBING.split())
    for each in lineage(of):
        members = definitions(each.node.body, each.module)
        if each.name in _INTRODUCED or (each is not of and each.name in shardwright.__all__):
            told |= {member.name for member in members}
        else:
            listed |= {member.name: member for member in members}
    if of.name in _ONLY:
        return [listed[name] for name in _ONLY[of.name].split()]
    is_description = lineage(of)[0].name == "Checked"
    return [
        member
        for name, member in listed.items()
        if name not in told and _is_for_users(member, is_description=is_description)
    ]


def _is_for_users(member: Definition, *, is_description: bool) -> bool:
    if member.name.startswith("_"):
        return member.name == "__init__"
    if isinstance(member.node, ast.AnnAssign):
        return "ClassVar" not in ast.unparse(member.node.annotation)
    return not is_description or member.name in _OF_DESCRIPTIONS


def _bullets(entries: Iterable[tuple[str, str]]) -> str:
    """Of code and its meaning. Short neighbours that need no words share a line."""
    lines, is_open = list[str](), False
    for code, words in entries:
        if is_open and not words and len(lines[-1]) + len(code) < markdown.WIDTH:
            lines[-1] += f", `{code}`"
        else:
            lines.append(f"- `{code}`" + f": {words}" * bool(words))
        is_open = not words
    return "\n".join(lines)


def _member(of: Definition, types: Types) -> tuple[str, str]:
    words = markdown.one_line(of.docstring)
    match of.node:
        case ast.FunctionDef(decorator_list=decorators):
            arguments, result = _signature(of, types)
            if any(re.search("property|^of_", ast.unparse(each)) for each in decorators):
                code = f"{of.name}: {result}"
            else:
                code = f"{of.name}({', '.join(arguments)})" + f" -> {result}" * (result != "None")
        case ast.AnnAssign(annotation=annotation, value=value):
            code = f"{of.name}: {types.text(annotation, of.module)}"
            code += f" = {ast.unparse(value)}" if value and not isinstance(value, ast.Call) else ""
            words = words or _help(annotation)
        case _:
            code = of.name
    return code, words


def _help(annotation: ast.expr) -> str:
    """A setting has it in its annotation."""
    for node in ast.walk(annotation):
        match node:
            case ast.Call(args=[ast.Constant(str(words)), *_]):
                return words
    return ""


def _signature(of: Definition, types: Types) -> tuple[list[str], str]:
    """The arguments and the result."""
    own = of.node.args

    def spelt(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        kind = f": {types.text(argument.annotation, of.module)}" if argument.annotation else ""
        return stars + argument.arg + kind + (f" = {ast.unparse(default)}" if default else "")

    leading = [*own.posonlyargs, *own.args]
    defaults = [None] * (len(leading) - len(own.defaults)) + own.defaults
    arguments = [each for each in map(spelt, leading, defaults) if each not in ("self", "cls")]
    if own.vararg or own.kwonlyargs:
        arguments.append(spelt(own.vararg, stars="*") if own.vararg else "*")
    arguments += map(spelt, own.kwonlyargs, own.kw_defaults)
    if own.kwarg:
        arguments.append(f"**{own.kwarg.arg}")
    return arguments, types.text(of.node.returns, of.module)


def _wrapped(name: str, arguments: list[str], result: str) -> str:
    """As many arguments to a line as fit."""
    pieces = [f"{each}," for each in arguments[:-1]] + [f"{''.join(arguments[-1:])}) -> {result}"]
    lines = [f"{name}({pieces[0]}"]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) < markdown.WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(f"    {piece}")
    return "\n".join(lines)
