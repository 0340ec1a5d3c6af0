"""The versioned envelope around everything that Shardwright saves."""

import json
from collections.abc import Mapping
from typing import Any

from shardwright.errors import InputError
from shardwright.files.text import PathLike, read_json, write_text
from shardwright.version import VERSION

FORMAT_VERSION = 1

_ENVELOPE_KEYS = ("format_version", "kind", "written_by")


def wrap(kind: str, body: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "written_by": f"shardwright {VERSION}",
        **body,
    }


def unwrap(document: object, source: object, *kinds: str) -> tuple[str, dict[str, Any]]:
    """The kind and the body of a document that must be one of `kinds`."""
    wanted = " or ".join(repr(kind) for kind in kinds)
    if not isinstance(document, dict) or "format_version" not in document:
        raise InputError(
            f"{source} has no format_version, so it is not a saved Shardwright file. "
            f"Give a file of kind {wanted}."
        )
    if (version := document["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{source} has format_version {version!r}; this release reads {FORMAT_VERSION}. "
            "Upgrade Shardwright."
        )
    if (kind := document.get("kind")) not in kinds:
        raise InputError(f"{source} has kind {kind!r}. Give a file of kind {wanted}.")
    return str(kind), {key: value for key, value in document.items() if key not in _ENVELOPE_KEYS}


def save_document(path: PathLike, kind: str, body: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(wrap(kind, body), indent=2, allow_nan=False) + "\n")


def load_document(path: PathLike, *kinds: str) -> tuple[str, dict[str, Any]]:
    return unwrap(read_json(path), path, *kinds)
