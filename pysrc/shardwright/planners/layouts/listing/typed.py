"""Reads the lists and ranges that flags take."""

import re

from shardwright.errors import InputError
from shardwright.files.checked import split_list
from shardwright.planners.layouts.listing.space import MAX_AXIS_VALUES


def parse_values(flag: str, text: str | None) -> list[int | str] | None:
    """Names are left for the library to check.

    >>> parse_values("--tp", "1, 4-6"), parse_values("--schedule", "1f1b gpipe")
    ([1, 4, 5, 6], ['1f1b', 'gpipe'])
    """
    if text is None:
        return None
    values: list[int | str] = []
    for word in split_list(flag, text):
        if span := re.fullmatch(r"(\d{1,9})(?:-|\.\.|:)(\d{1,9})", word):
            low, high = map(int, span.groups())
            if not 0 <= high - low < MAX_AXIS_VALUES:
                raise InputError(
                    f"{flag} has the range {word}; write it from low to high, "
                    f"with at most {MAX_AXIS_VALUES:,} values."
                )
            values += range(low, high + 1)
        elif re.fullmatch(r"0\d+", word):
            raise InputError(f"{flag} is {text}; commas separate values, so write 1024, not 1,024.")
        else:
            values.append(int(word) if re.fullmatch(r"-?\d{1,18}", word) else word)
        if len(values) > MAX_AXIS_VALUES:
            raise InputError(f"{flag} lists over {MAX_AXIS_VALUES:,} values; shorten it.")
    return values


def parse_pins(flag: str, text: str) -> dict[str, str]:
    """
    >>> parse_pins("--why", "tp=4, micro-batch=2")
    {'tp': '4', 'micro_batch': '2'}
    """
    pins = [pin.partition("=") for pin in text.replace(",", " ").split()]
    if not pins or not all(name and value for name, _, value in pins):
        raise InputError(f"{flag} is {text!r}; write it like tp=4,pp=2.")
    return {name.lower().replace("-", "_"): value for name, _, value in pins}
