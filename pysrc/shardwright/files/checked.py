"""Values that check themselves, whether they come from a file or from a caller."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardwright.errors import InputError, suggestion

Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**31)]
CountOrZero: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]
Positive: TypeAlias = Annotated[float, Field(gt=0)]
NotNegative: TypeAlias = Annotated[float, Field(ge=0)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Efficiency: TypeAlias = Annotated[float, Field(gt=0, le=1)]

_MOST_PROBLEMS_SHOWN = 4


class Checked(BaseModel):
    """A frozen, keyword-only value. A bad or misspelt field raises `InputError`.

    Rules between fields go in a pydantic `model_validator` that raises `InputError`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(_explain(error, type(self))) from None

    @classmethod
    def parse(cls, fields: object, source: object) -> Self:
        """Build from a file's contents. Errors start with `source`."""
        if not isinstance(fields, Mapping):
            raise InputError(f"{source}: expected keys and values, found {reprlib.repr(fields)}")
        try:
            return cls(**fields)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        kept = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**kept | changes)


def _explain(error: ValidationError, model: type[BaseModel]) -> str:
    # A misspelt key also shows as a missing one, so unknown keys come first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    lines = list(dict.fromkeys(_describe(problem, model) for problem in problems))
    hidden = len(lines) - _MOST_PROBLEMS_SHOWN
    return "\n".join(lines[:_MOST_PROBLEMS_SHOWN] + [f"... and {hidden} more."] * (hidden > 0))


def _describe(problem: Mapping[str, Any], model: type[BaseModel]) -> str:
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])[1:]
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key {where!r}. {suggestion(where, model.model_fields)}"
        case "missing":
            return f"{where} is missing; add it."
        case "value_error":
            cause = problem["ctx"]["error"]
            return f"{where}: {cause}" if where else str(cause)
    rule = problem["msg"].replace("Input should", "it must", 1)
    return f"{where} is {reprlib.repr(problem['input'])}; {rule[0].lower()}{rule[1:]}."
