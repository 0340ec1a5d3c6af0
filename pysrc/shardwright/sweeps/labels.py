"""The words for an input's values and for a point."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardwright.files.checked import Checked
from shardwright.hardware import GPUS, Hardware, load_hardware
from shardwright.job.edits import GROUPED
from shardwright.models.model import Model
from shardwright.models.transformer import MODELS, Transformer, load_model

if TYPE_CHECKING:
    import pyarrow as pa

_MOST_CHANGES = 4


def value_names(values: Sequence[Any]) -> list[str | None]:
    """Objects that differ get different names.

    >>> gpu = load_hardware("h100")
    >>> value_names([gpu, gpu.replace(hbm_gb_per_s=4000), "b200", (1, 2), None])
    ['h100', 'h100 (hbm_gb_per_s=4000)', 'b200', '1 2', None]
    """
    names = list(map(_name, values))
    namesakes: dict[str, list[int]] = {}
    for at, value in enumerate(values):
        if not isinstance(value, str | int | float | tuple | None):
            namesakes.setdefault(str(names[at]), []).append(at)
    for name, places in namesakes.items():
        for at, own in zip(places, _told_apart(name, [values[at] for at in places]), strict=True):
            names[at] = own
    return names


def point_labels(varied: Mapping[str, tuple["pa.Array", Any]], rows: int) -> "pa.Array":
    """Such as `gpu=h100, gpus=64`, from each input's distinct values and which one each row has."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not varied:
        return pa.repeat("", rows)
    parts = [
        pa.array([f"{name}={_text(value)}" for value in values.to_pylist()]).take(which)
        for name, (values, which) in varied.items()
    ]
    return pc.binary_join_element_wise(*parts, ", ")


def _name(value: Any) -> str | None:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    if isinstance(value, str | int | float):
        return str(value)
    return None if value is None else getattr(value, "name", type(value).__name__)


def _text(value: Any) -> str:
    if value is None:
        return "default"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _told_apart(name: str, objects: list[Any]) -> list[str]:
    """By how each differs from the built-in of that name, or else from the others."""
    built_in = _built_in(name, objects[0])
    if built_in is None and len(objects) == 1:
        return [name]
    fields = list(map(_fields, objects))
    base = _fields(built_in or objects[0])
    differing = [
        key
        for key in dict.fromkeys(k for own in fields for k in own)
        if any(own.get(key) != base.get(key) for own in fields)
    ]
    names, seen = [], dict[str, list[Any]]()
    for value, own in zip(objects, fields, strict=True):
        keys = [key for key in differing if built_in is None or own.get(key) != base.get(key)]
        plain = [key for key in keys if isinstance(own.get(key), int | float | str | None)]
        changes = [f"{key}={_text(own.get(key))}" for key in plain[:_MOST_CHANGES]]
        changes += ["edited"] * (len(changes) < len(keys))
        words = f"{name} ({', '.join(changes)})" if changes else name
        alike = seen.setdefault(words, [])
        if value not in alike:
            alike.append(value)
        number = alike.index(value) + 1
        names.append(words if number == 1 else f"{words} #{number}")
    return names


def _built_in(name: str, like: Any) -> Any:
    if isinstance(like, Hardware) and GPUS.find(name) == name:
        return load_hardware(name)
    is_model = isinstance(like, Transformer | Model)
    return load_model(name) if is_model and MODELS.find(name) == name else None


def _fields(value: Any) -> dict[str, Any]:
    """Under the names that a study uses for them."""
    if not isinstance(value, Checked):
        return {}
    fields: dict[str, Any] = {}
    for key, own in value:
        inner = dict(own) if isinstance(own, Checked | dict) else {key: own}
        spelt = {field: name for name, field in GROUPED.get(key, {}).items()}
        if isinstance(own, Checked):
            spelt = {field: f"{key}.{field}" for field in inner} | spelt
        fields |= {spelt.get(field, field): entry for field, entry in inner.items()}
    return fields
