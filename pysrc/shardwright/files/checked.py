"""Values that check themselves, whether they come from a file or from a caller."""

import re
import reprlib
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardwright.errors import InputError, suggestion

Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**31)]
CountOrZero: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]
Positive: TypeAlias = Annotated[float, Field(gt=0)]
NotNegative: TypeAlias = Annotated[float, Field(ge=0)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Efficiency: TypeAlias = Annotated[float, Field(gt=0, le=1)]

BUILDER: ContextVar[Callable[..., None] | None] = ContextVar("builder", default=None)
"""Takes over the building of each value while formulas are recorded on a tape."""

_MOST_PROBLEMS_SHOWN = 4


class Checked(BaseModel):
    """A frozen, keyword-only value. A bad or misspelt field raises `InputError`.

    Rules between fields go in a pydantic `model_validator` that raises `InputError`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **fields: Any) -> None:
        if builder := BUILDER.get():
            builder(self, fields, self._build)
        else:
            self._build(fields)

    def _build(self, fields: dict[str, Any]) -> None:
        if not self.__pydantic_complete__:
            _build_parts(type(self))
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(_explain(error, type(self), fields)) from None

    @classmethod
    def parse(cls, fields: object, source: object) -> Self:
        """Build from a file's contents. Errors start with `source`."""
        if not isinstance(fields, Mapping):
            raise InputError(f"{source}: expected keys and values, found {reprlib.repr(fields)}")
        try:
            return cls(**fields)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        """Pydantic would also give what cached properties have stored."""
        cached = vars(self).keys() - type(self).model_fields
        yield from (entry for entry in super().__iter__() if entry[0] not in cached)

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        kept = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**kept | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As pydantic's, without what was worked out from the fields as they were."""
        copy = super().model_copy(update=update, deep=deep)
        for name in vars(copy).keys() - type(self).model_fields.keys() if update else ():
            del vars(copy)[name]
        return copy


def _build_parts(kind: type[Checked]) -> None:
    """Their schemas are then made once, and not once more within that of the whole."""
    for field in kind.model_fields.values():
        if type(field.annotation) is type(Checked):
            field.annotation.model_rebuild()


class Unit(NamedTuple):
    """The values that are usual in a unit, and the units that people write instead."""

    low: float
    high: float
    others: Mapping[str, float]
    """How many of each make one of this."""

    def slip(self, name: str, value: float) -> str:
        """Empty, unless `value` is unusual and another unit explains it.

        >>> Unit(20, 1e5, {"TB/s": 1e-3}).slip("hbm_gb_per_s", 3.35)
        'hbm_gb_per_s is 3.35, far too low. If that is in TB/s, write 3350.'
        """
        if self.low <= value <= self.high:
            return ""
        for unit, count in self.others.items():
            if self.low <= value / count <= self.high:
                return (
                    f"{name} is {value:g}, far too {'low' if value < self.low else 'high'}. "
                    f"If that is in {unit}, write {value / count:.4g}."
                )
        return ""


PARTS_OF_GIB = {"MiB": 2**10, "bytes": 2**30}


def split_list(name: str, text: str) -> list[str]:
    """The words of a typed list. A comma that may be a thousands separator is refused.

    >>> split_list("--global-batch", "64,128, 192")
    ['64', '128', '192']
    """
    for head, tail in re.findall(r"(?<!\d)([1-9]\d{0,2}),(?=(\d{3})(?!\d))", text):
        # Lists such as 96,192 and 8,512 climb in small steps, or in powers of two.
        is_list = int(tail) <= 8 * int(head) or int(head).bit_count() == int(tail).bit_count() == 1
        if tail.startswith("0") or not is_list:
            raise InputError(
                f"{name} is {text}, which is ambiguous: commas separate values. For one number "
                f"write {head}{tail}, not {head},{tail}; for two, write '{head} {int(tail)}'."
            )
    return text.replace(",", " ").split()


def _explain(error: ValidationError, model: type[BaseModel], fields: Mapping[str, Any]) -> str:
    # A misspelt key also shows as a missing one, so unknown keys come first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    endings: dict[str, dict[str, None]] = {}  # a field of several types has one for each
    for problem in problems:
        opening, ending = _describe(problem, model, _place(problem, fields))
        endings.setdefault(opening, {})[ending] = None
    lines = [
        opening + " or ".join(ends) + "." * ("" not in ends) for opening, ends in endings.items()
    ]
    hidden = len(lines) - _MOST_PROBLEMS_SHOWN
    return "\n".join(lines[:_MOST_PROBLEMS_SHOWN] + [f"... and {hidden} more."] * (hidden > 0))


def _place(problem: Mapping[str, Any], value: Any) -> str:
    """The path to the bad value, without the names that pydantic gives to a union's types."""
    where = ""
    for depth, part in enumerate(problem["loc"], 1):
        if isinstance(part, int):
            where += f"[{part}]"
        elif (
            depth == 1
            or (isinstance(value, Mapping) and part in value)
            or (problem["type"] == "missing" and depth == len(problem["loc"]))
        ):
            where += f".{part}"
        else:
            continue
        with suppress(LookupError, TypeError):
            value = value[part]
    return where[1:]


def _describe(problem: Mapping[str, Any], model: type[BaseModel], where: str) -> tuple[str, str]:
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key {where!r}. {suggestion(where, model.model_fields)}", ""
        case "missing":
            return f"{where} is missing; add it.", ""
        case "value_error":
            cause = str(problem["ctx"]["error"])
            is_named = not where or cause.startswith(f"{where} ")
            return cause if is_named else f"{where}: {cause}", ""
    opening = f"{where} is {reprlib.repr(problem['input'])}; "
    message = re.sub(r" after validation| for <class .*>|, unable to .*", "", problem["msg"])
    if rule := re.fullmatch(r"\w+ should (.*)", message.replace(" is not ", " should be ", 1)):
        return f"{opening}it must ", rule[1]
    return opening, message[0].lower() + message[1:]
