"""Corrections to the built-in constants, fitted to a user's own measurements."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import tomli_w

from shardwright.errors import InputError
from shardwright.files.checked import Checked, Count, NotNegative, Positive
from shardwright.files.envelope import unwrap, wrap
from shardwright.files.text import PathLike, read_toml, write_text
from shardwright.hardware.op_times import OpTimes
from shardwright.hardware.spec import Hardware, Speeds

Factor: TypeAlias = Literal[
    "gemm",
    "attention",
    "memory",
    "nvlink",
    "network",
    "host",
    "step_overhead",
    "overlap_cost",
    "activations",
    "allocator_slack",
]


class Fit(Checked):
    """Factors on the built-in constants, for one framework."""

    framework: str
    gpus: tuple[str, ...]
    """Those that its runs were measured on."""
    runs: Count
    factors: dict[Factor, Positive]
    error: NotNegative | None = None
    """Nine in ten held-out runs were predicted within this share of their step time."""

    def __str__(self) -> str:
        return f"{self.framework} on {', '.join(self.gpus)}"


class Calibration(Checked):
    """What `shardwright calibrate` and `shardwright profile` learn about a cluster."""

    hardware: dict[str, float] = {}  # noqa: RUF012 - pydantic copies defaults
    """Measured fields of `Hardware`, which replace the GPU file's."""
    fits: tuple[Fit, ...] = ()
    op_times: OpTimes | None = None

    def save(self, path: PathLike) -> None:
        body = self.model_dump(mode="json", exclude_none=True)
        write_text(path, tomli_w.dumps(wrap("calibration", body)))

    def applied_to(self, hardware: Hardware) -> Hardware:
        if not self.hardware:
            return hardware
        try:
            return hardware.replace(**self.hardware)
        except InputError as error:
            raise InputError(f"the calibration's [hardware]: {error}") from None

    def closest_fit(self, gpu: str, framework: str | None = None) -> Fit | None:
        """The fit for this framework or, failing that, one that was made on this GPU."""
        return max(
            self.fits,
            key=lambda fit: (fit.framework == framework, gpu in fit.gpus, fit.runs),
            default=None,
        )

    def speeds(self, gpu: str) -> Speeds:
        """The speed factors alone, for planners that have no framework profile."""
        fit = self.closest_fit(gpu)
        factors: Mapping[Factor, float] = fit.factors if fit else {}
        return Speeds(
            **{key: value for key, value in factors.items() if key in Speeds.model_fields}
        )


def load_calibration(source: Calibration | PathLike | None) -> Calibration:
    """None gives the empty calibration, which changes nothing."""
    if source is None:
        return Calibration()
    if isinstance(source, Calibration):
        return source
    _, body = unwrap(read_toml(source), source, "calibration")
    return Calibration.parse(body, source)
