"""A key for each point, which changes whenever anything that its row rests on does."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.files.checked import Checked
from shardwright.hardware.cost_model import CostModel
from shardwright.hardware.mixed import MixedCluster
from shardwright.kernels.arrays import Counts
from shardwright.sweeps.points import Points
from shardwright.sweeps.sources import Sources
from shardwright.sweeps.study import Study
from shardwright.version import VERSION


@cache
def edition() -> str:
    """The version, with a digest of the formulas and constants, which a checkout can change."""
    digest = hashlib.blake2b(digest_size=6)
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".toml"):
            digest.update(path.read_bytes())
    return f"{VERSION}+{digest.hexdigest()}"


def point_keys(study: Study, points: Points, sources: Sources) -> Counts:
    """The sum, in 64 bits, of a hash of each input as loaded: a file counts by what it holds.

    A sum does not depend on the order of the inputs, and takes one hash for each distinct value.
    """
    rows = np.arange(len(points))
    keys = np.full(len(points), _hash(edition(), study.planner, study.top))
    grouped = {name for names in sources.groups for name in names}
    for names in sources.groups:
        first, which = points.groups(rows, names)
        parts = (sources.loaded(points.at(row, names)) for row in first.tolist())
        keys += np.array([_hash(part) if part else 0 for part in parts])[which]
    for name in set(points.names) - grouped:
        hashes = [0 if value is None else _hash(name, value) for value in points.values(name)]
        keys += np.array(hashes)[points.codes(name, rows)]
    return keys


def _hash(*values: Any) -> int:
    text = json.dumps(values, sort_keys=True, default=_contents)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _contents(value: Any) -> Any:
    if isinstance(value, CostModel):
        return value.name, value.digest
    if isinstance(value, MixedCluster):
        return value.pools
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.model_dump(mode="json") if isinstance(value, Checked) else value.to_dict()
