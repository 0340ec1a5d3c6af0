"""How a setting is declared, so that keywords, flags and columns can follow from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BeforeValidator, create_model

from shardwright.files.checked import Checked


@dataclass(frozen=True)
class About:
    """Goes in the annotation of a field that users may set."""

    help: str
    flag: str = ""
    """A switch's flag, where that is not its name alone."""
    aliases: tuple[str, ...] = ()
    """Its other names, such as the column of a table of runs."""
    searched: bool = False
    default: Any = None
    """For an axis that `simulate` does not choose."""


class Setting(NamedTuple):
    name: str
    kind: Any
    """Its annotation, with the checks on its values."""
    about: About
    group: type[Checked]

    @property
    def plain_type(self) -> type:
        """What a typed value is read as."""
        parts = [part for part in parts_of(self.kind) if type(part) is type]
        return next((kind for kind in (tuple, bool, int, float) if kind in parts), str)

    @property
    def choices(self) -> tuple[Any, ...]:
        """Empty unless its values are a fixed few."""
        literals = (part for part in parts_of(self.kind) if get_origin(part) is Literal)
        return tuple(value for literal in literals for value in get_args(literal))


def parts_of(annotation: Any) -> Iterator[Any]:
    yield from (annotation, get_origin(annotation))
    for argument in get_args(annotation):
        yield from parts_of(argument)


def settings_of(*groups: type[Checked]) -> Iterator[Setting]:
    for group in groups:
        for name, field in group.model_fields.items():
            about = next((entry for entry in field.metadata if isinstance(entry, About)), None)
            if about is not None:
                yield Setting(name, Annotated[field.annotation, *field.metadata], about, group)


def derived(name: str, base: type[Checked], fields: dict[str, tuple[Any, Any]]) -> Any:
    """A class with these annotations and defaults. To be pickled, it must be beside `base`."""
    definitions: dict[str, Any] = fields
    return create_model(name, __base__=base, __module__=base.__module__, **definitions)


def plain_name(value: Any) -> Any:
    """Lets users write `All-to-All` for `all_to_all`."""
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def spelling(**synonyms: str) -> Callable[[Any], Any]:
    return lambda value: synonyms.get(str(name := plain_name(value)), name)


AnySpelling = BeforeValidator(plain_name)
