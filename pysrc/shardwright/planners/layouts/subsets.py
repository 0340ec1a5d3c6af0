"""Whether a mixed cluster does better with some kinds of GPU left out."""

from collections.abc import Iterator
from itertools import combinations

from shardwright.files.display import format_seconds
from shardwright.job.job import Job
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.prediction import LayoutPlan


def smaller_clusters(job: Job, axes: Axes) -> Iterator[tuple[Job, Axes]]:
    """The job on each choice of whole kinds. Limits that follow from the GPU count are lifted."""
    pools = job.mix.pools if job.mix else ()
    for kept in range(1, len(pools)):
        for some in combinations(pools, kept):
            gpus = sum(pool.size for pool in some)
            yield job.changed(gpu=dict(some)), axes.replace(gpus=gpus, dp=None, pp=None)


def alone_note(part: LayoutPlan) -> str:
    step = format_seconds(part.step_time_s)
    return f"On {part.job.cluster_title} alone, a step takes {step}, with {part.caption}."


def subset_note(whole: LayoutPlan, part: LayoutPlan) -> str:
    """`part` is the best plan that leaves some kind out."""
    used = {pool.gpu.name for pool in part.job.pools}
    idle = " and ".join(pool.gpu.name for pool in whole.job.pools if pool.gpu.name not in used)
    gain = whole.tokens_per_s_per_gpu * whole.gpus / (part.tokens_per_s_per_gpu * part.gpus) - 1
    alone = f"{part.job.cluster_title} alone take {format_seconds(part.step_time_s)} a step"
    if gain <= 0:
        return (
            f"Leaving out the {idle} GPUs is better: {alone}, against "
            f"{format_seconds(whole.step_time_s)}, with {part.layout}."
        )
    doubt = ", which is within the prediction's error" * (gain < whole.job.time_error)
    return f"The {idle} GPUs add {gain:.0%} to the speed{doubt}: {alone}."
