"""What the page sends, and how its typed text becomes the library's keywords."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from shardwright.errors import InputError, suggestion
from shardwright.explorer import limits
from shardwright.explorer.controls import LAYOUT, Control, Mode, controls_by_name
from shardwright.files.checked import Checked, CountOrZero, NotNegative
from shardwright.files.display import printable
from shardwright.job.layout import Batch
from shardwright.planners.layouts.listing.typed import parse_values

Text: TypeAlias = Annotated[str, Field(max_length=limits.MAX_FIELD_CHARACTERS)]
FileName: TypeAlias = Annotated[str, Field(pattern=r"^[^/\\\x00]{1,120}$")]


class TypedJob(Checked):
    """All that the page's address holds of a job."""

    mode: Mode = "plan"
    fields: dict[str, str] = Field(default_factory=dict)
    files: dict[FileName, str] = Field(default_factory=dict, max_length=limits.MAX_FILES)
    """A launch's, and those that fields name, such as a model's config."""

    @property
    def launch_files(self) -> list[str]:
        """Without those that a field names, or that another script runs or sources."""
        return [name for name, text in self.files.items() if text.strip() and not self._names(name)]

    def _names(self, file: str) -> bool:
        if any(file in re.split("[,+:]", text.strip()) for text in self.fields.values()):
            return True
        others = (text for name, text in self.files.items() if name != file)
        mention = re.compile(rf"^[^#\n]*?(?<![\w.-]){re.escape(file)}\b", re.MULTILINE)
        return file.endswith((".sh", ".env")) and any(map(mention.search, others))

    def keywords(self) -> dict[str, Any]:
        known = {n: each for n, each in controls_by_name().items() if self.mode in each.modes}
        keywords = {}
        for name, text in self.fields.items():
            if name not in known:
                raise InputError(f"unknown setting {name[:40]!r}. {suggestion(name[:40], known)}")
            with blaming(name):
                if len(text) > limits.MAX_FIELD_CHARACTERS or not text.isprintable():
                    raise InputError(
                        f"{name} must be a line of at most {limits.MAX_FIELD_CHARACTERS} "
                        f"characters, but it is {text[:20]!r}... Shorten it."
                    )
                if text.strip():
                    keywords[name] = _value(known[name], text.strip(), self.mode)
        return keywords


class Picked(Checked):
    job: TypedJob = Field(default_factory=TypedJob)
    pick: CountOrZero | None = None
    """A row of the ranking. None is the one that is put first."""


class Question(Picked):
    """Each answer reads those fields that it needs."""

    pinned: Picked | None = None
    pins: Text = ""
    window_s: tuple[NotNegative, NotNegative] | None = None
    width_px: Annotated[int, Field(ge=100, le=4000)] = 1000
    batch: Batch | None = None
    """A column of the map. None is the picked plan's."""


def _value(control: Control, text: str, mode: Mode) -> Any:
    """What is not of the control's type is left for the library to refuse."""
    is_axis = control.group == LAYOUT or control.name == "global_batch"
    if control.kind is bool:
        return {"true": True, "false": False}.get(text, text)
    if control.kind is tuple or (is_axis and mode == "plan"):
        values = parse_values(control.name, text) or []
        return values[0] if len(values) == 1 and control.kind is not tuple else values
    with suppress(ValueError):
        return control.kind(text)
    return text


class _BlamedError(InputError):
    def __init__(self, message: str, control: str) -> None:
        super().__init__(message)
        self.control = control


@contextmanager
def blaming(control: str) -> Iterator[None]:
    """Bad input meanwhile is that control's."""
    try:
        yield
    except InputError as error:
        raise _BlamedError(str(error), control) from None


def problem_of(error: Exception) -> dict[str, Any]:
    """The library's message, and the controls that it names, in its order."""
    words = re.findall(r"\w+(?:-\w+)*", str(error))
    named = [name for w in words if (name := w.replace("-", "_")) in controls_by_name()]
    if isinstance(error, _BlamedError):
        named = [error.control]
    return {"message": printable(str(error)), "controls": list(dict.fromkeys(named))}
