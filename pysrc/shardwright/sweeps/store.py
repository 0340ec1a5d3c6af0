"""Finished rows, by key. In a folder they stream to part files, each whole or absent."""

import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shardwright.errors import InputError
from shardwright.files.envelope import wrap
from shardwright.files.text import PathLike, replacing
from shardwright.kernels.arrays import Counts, Flags

if TYPE_CHECKING:
    import pyarrow as pa

RESULTS_FILE = "results.parquet"
PLANS_FILE = "plans.parquet"

_PART_EVERY_S = 1.0


class Store:
    """Holds the rows of the `keys`, which are distinct and sorted. Others stay on disk, unread."""

    def __init__(self, folder: Path | None, keys: Counts, schema: "pa.Schema") -> None:
        self._parts = folder / "parts" if folder else None
        self._keys, self._schema = keys, schema
        self._tables = [schema.empty_table()]
        self._unsaved: list[pa.Table] = []
        self._saved_at = -np.inf
        self.missing: Flags = np.ones(len(keys), np.bool_)
        if self._parts:
            _prepare(self._parts)
            for path in sorted(self._parts.glob("part-*.parquet")):
                self._read(path)

    def add(self, rows: "pa.Table", with_inputs: "pa.Table | None") -> None:
        """`with_inputs` is the same rows as they are to be saved."""
        self._tables.append(rows)
        if with_inputs is not None:
            self._unsaved.append(with_inputs)
        if time.monotonic() - self._saved_at >= _PART_EVERY_S:
            self.save()

    def save(self) -> None:
        import pyarrow as pa

        if self._parts and self._unsaved:
            table = pa.concat_tables(self._unsaved)
            self._unsaved = []
            write_parquet(self._parts / f"part-{secrets.token_hex(8)}.parquet", table)
        self._saved_at = time.monotonic()

    def rows(self) -> "pa.Table":
        import pyarrow as pa

        return pa.concat_tables(self._tables)

    def _read(self, path: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as part:
                keys = part.read(["key"])["key"].to_numpy()
                place = np.searchsorted(self._keys, keys) % len(self._keys)
                wanted = (self._keys[place] == keys) & self.missing[place]
                if wanted.any():
                    self._tables.append(part.read(self._schema.names).filter(wanted))
                    self.missing[place[wanted]] = False
        except (pa.ArrowException, OSError, KeyError):
            return  # Cut short, as by a power failure: its points are run again.


def write_parquet(path: PathLike, table: "pa.Table") -> None:
    import pyarrow.parquet as pq

    envelope = {key: str(value) for key, value in wrap("sweep", {}).items()}
    table = table.replace_schema_metadata((table.schema.metadata or {}) | envelope)
    with replacing(path) as scratch:
        pq.write_table(table, scratch, row_group_size=1 << 17, write_page_checksum=True)


def _prepare(parts: Path) -> None:
    """An earlier study's tables go, so that an interrupted sweep never shows them as its own."""
    tables = [parts.with_name(name) for name in (RESULTS_FILE, PLANS_FILE)]
    try:
        for table in tables:
            if table.exists() and not parts.is_dir():
                raise InputError(f"{table} is not from a sweep. Move it, or use another folder.")
            table.unlink(missing_ok=True)
        parts.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {parts.parent}: {error.strerror}. Give a folder that you can write."
        ) from error
