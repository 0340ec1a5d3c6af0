"""Corrections to the built-in constants, fitted to a user's own measurements."""

from typing import Literal, TypeAlias

from shardwright.errors import InputError
from shardwright.files.cache import parsed_once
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
    precisions: tuple[str, ...] = ()
    """Likewise. If it names none, it holds for all."""
    runs: Count
    factors: dict[Factor, Positive]
    error: NotNegative | None = None
    """Nine in ten held-out runs were predicted within this share of their step time."""
    correction: Positive | None = None
    """Of runs too few to give that error: the median step time over its uncalibrated prediction."""

    outdated: bool = False
    """It was made on constants that its framework's profile no longer has."""

    def from_version1(self) -> "Fit":
        """The fsdp profile then had llm-foundry's constants."""
        return self.replace(outdated=True) if self.framework == "fsdp" else self

    def __str__(self) -> str:
        precisions = f" in {', '.join(self.precisions)}" if self.precisions else ""
        return f"{self.framework} on {', '.join(self.gpus)}{precisions}"

    def holds_for(self, gpu: str, precision: str | None) -> bool:
        alike = {"bf16", "fp16"} if precision in ("bf16", "fp16") else {precision}
        unlimited = precision is None or not self.precisions
        return gpu in self.gpus and (unlimited or not alike.isdisjoint(self.precisions))


class Calibration(Checked):
    """What `shardwright calibrate` and `shardwright profile` learn about a cluster."""

    gpu: str | None = None
    """The one that `hardware` was measured on."""
    hardware: dict[str, float] = {}  # noqa: RUF012 - pydantic copies defaults
    """Measured fields of `Hardware`, which replace that GPU's."""
    fits: tuple[Fit, ...] = ()
    op_times: OpTimes | None = None

    def save(self, path: PathLike) -> None:
        body = self.model_dump(mode="json", exclude_none=True)
        import tomli_w

        write_text(path, tomli_w.dumps(wrap("calibration", body)))

    def applied_to(self, hardware: Hardware) -> Hardware:
        if not self.hardware or self.gpu not in (None, hardware.name):
            return hardware
        try:
            return hardware.replace(**self._figures)
        except InputError as error:
            raise InputError(f"the calibration's [hardware]: {error}") from None

    def overruled(self, figures: dict[str, float]) -> "Calibration":
        """With these checked figures, wherever it would replace them."""
        stated = {name: figures[name] for name in self._figures if name in figures}
        return self.model_copy(update={"hardware": self.hardware | stated}) if stated else self

    @property
    def _figures(self) -> dict[str, float]:
        # A rate that was measured without these two is the bus bandwidth of every collective.
        zeroed = ("switch_share", "own_copy_share") * ("nvlink_efficiency" in self.hardware)
        return dict.fromkeys(zeroed, 0.0) | self.hardware

    def closest_fit(
        self, gpu: str, framework: str | None = None, precision: str | None = None
    ) -> Fit | None:
        """Of the fits that were made on this GPU, this framework's, or else the largest."""
        fits = [fit for fit in self.fits if fit.holds_for(gpu, precision)]
        return max(fits, key=lambda fit: (fit.framework == framework, fit.runs), default=None)

    def speeds(self, gpu: str) -> Speeds:
        """That fit's factors on speeds."""
        factors = fit.factors if (fit := self.closest_fit(gpu)) else {}
        return Speeds(
            **{key: value for key, value in factors.items() if key in Speeds.model_fields}
        )

    def with_links(self, gpu: str, links: dict[str, float]) -> "Calibration":
        """Links of another GPU give way."""
        kept = self.hardware if self.gpu in (None, gpu) else {}
        return self.replace(gpu=gpu, hardware=kept | links)


def load_calibration(source: Calibration | PathLike | None) -> Calibration:
    """None gives the empty calibration, which changes nothing."""
    found = shared_calibration(source)
    return found if found is source else found.model_copy(deep=True)


def shared_calibration(source: Calibration | PathLike | None) -> Calibration:
    """The same object for as long as its file stays the same, so its dicts must not be edited."""
    if source is None:
        return Calibration()
    if isinstance(source, Calibration):
        return source
    return parsed_once(_parsed, source)


def _parsed(source: PathLike) -> Calibration:
    _, version, body = unwrap(read_toml(source), source, "calibration")
    calibration = Calibration.parse(body, source)
    if version > 1:
        return calibration
    calibration = calibration.replace(fits=[fit.from_version1() for fit in calibration.fits])
    # Version 1 named GPUs only in its fits, which were made on top of its links.
    gpus = {gpu for fit in calibration.fits for gpu in fit.gpus}
    if calibration.hardware and len(gpus) == 1:
        return calibration.replace(gpu=gpus.pop())
    return calibration
