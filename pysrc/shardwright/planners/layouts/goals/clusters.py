"""The clusters that `gpu` lists, and their prices."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from shardwright.errors import InputError
from shardwright.files import sandbox
from shardwright.hardware import GPUS, Hardware, load_hardware
from shardwright.hardware.mixed import ClusterSource, MixedCluster, load_cluster
from shardwright.hardware.spec import has_counts
from shardwright.job.job import Job
from shardwright.job.settings import partial_recipe

Prices: TypeAlias = float | str | Sequence[float] | Mapping[Any, float]

_MOST_CLUSTERS = 64


class Cluster(NamedTuple):
    gpu: Hardware | MixedCluster
    gpus: int | None
    """If `gpu` was given with counts."""
    kinds: tuple[str, ...]
    """In the order in which they were given."""

    @property
    def name(self) -> str:
        if isinstance(self.gpu, MixedCluster):
            return self.gpu.as_one().name
        return self.gpu.name + f":{self.gpus}" * bool(self.gpus)


def read_clusters(gpu: ClusterSource | Iterable[ClusterSource]) -> list[Cluster]:
    """
    >>> [cluster.name for cluster in read_clusters("H100, a100:8+b200:8, h100")]
    ['h100', 'b200:8+a100:8']
    """
    sources: Any = gpu
    if isinstance(gpu, str) and "," in gpu and not sandbox.is_file(gpu):
        sources = [part.strip() for part in gpu.split(",") if part.strip()]
    elif isinstance(gpu, str | Mapping | Hardware) or not isinstance(gpu, Iterable):
        sources = [gpu]
    clusters: dict[str, Cluster] = {}
    for source in sources:
        loaded, count = load_cluster(source)
        cluster = Cluster(loaded, count, _kinds(source if count else loaded))
        if clusters.setdefault(cluster.name, cluster).gpu != loaded:
            raise InputError(f"two different GPUs are named {cluster.name}; rename one.")
        if len(clusters) > _MOST_CLUSTERS:
            raise InputError(f"gpu lists over {_MOST_CLUSTERS} clusters; shorten it.")
    if not clusters:
        raise InputError("gpu lists no GPU; name one, such as h100.")
    return list(clusters.values())


def read_prices(given: Prices | None, clusters: Sequence[Cluster]) -> dict[str, float]:
    """For each kind of GPU; empty if none was given.

    >>> read_prices("2.5,4", read_clusters("h100,b200"))
    {'h100': 2.5, 'b200': 4.0}
    """
    if given is None:
        return {}
    kinds = list(dict.fromkeys(kind for cluster in clusters for kind in cluster.kinds))
    fix = f"Give one for each, like {','.join(f'{kind}=PRICE' for kind in kinds)}."
    prices: Any = given
    if isinstance(given, str):
        words = [word.strip() for word in given.split(",")]
        pairs = [word.rpartition("=") for word in words]
        prices = words if "=" not in given else {name.strip(): price for name, _, price in pairs}
        if len(prices) < len(words) or "" in prices:
            raise InputError(f"gpu_hour_price is {given!r}; name each kind of GPU once. {fix}")
    if isinstance(prices, Mapping):
        prices = {_name(kind): price for kind, price in prices.items()}
        if missing := [kind for kind in kinds if prices.get(kind) is None]:
            raise InputError(f"gpu_hour_price has no price for {', '.join(missing)}. {fix}")
        prices = [prices[kind] for kind in kinds]
    prices = list(prices) if isinstance(prices, Iterable) else [prices]
    if len(prices) == len(clusters) == 1:
        prices *= len(kinds)
    if len(prices) != len(kinds) or None in prices:
        raise InputError(f"gpu_hour_price is {given!r}, but gpu has {', '.join(kinds)}. {fix}")
    checked = [partial_recipe({"gpu_hour_price": price}).gpu_hour_price for price in prices]
    return dict(zip(kinds, checked, strict=True))


def priced(job: Job, prices: Mapping[str, float]) -> Job:
    """A mixed cluster's price is the mean over its GPUs."""
    if not prices:
        return job
    pools = job.mix.pools if job.mix else [(job.gpu, 1)]
    each = [prices[gpu.name] for gpu, _ in pools]
    total = sum(price * size for price, (_, size) in zip(each, pools, strict=True))
    mean = each[0] if len(set(each)) == 1 else total / sum(size for _, size in pools)
    return job.changed(gpu_hour_price=mean)


def _kinds(source: Any) -> tuple[str, ...]:
    if isinstance(source, MixedCluster):
        source = dict(source.pools)
    elif has_counts(source):
        source = dict.fromkeys(part.rpartition(":")[0].strip() for part in source.split("+"))
    return tuple(map(_name, source if isinstance(source, Mapping) else [source]))


def _name(kind: Any) -> str:
    """A price list may hold kinds that we do not know."""
    if isinstance(kind, Hardware):
        return kind.name
    return GPUS.find(str(kind)) or (
        load_hardware(kind).name if sandbox.is_file(f"{kind}") else kind
    )
