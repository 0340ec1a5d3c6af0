"""The colours that pictures and the explorer share."""

from collections.abc import Iterable

INK, MUTED, RULE, IDLE = "#1f2933", "#616e7c", "#d9dee4", "#eef1f4"
BLUE, SKY, TEAL, PURPLE, PINK = "#2f6bc0", "#8dbdea", "#1a9c86", "#8a5fc2", "#e07fb2"
ORANGE, YELLOW, RED, SLATE, GREY = "#f39c3d", "#f2d355", "#c93a3a", "#5b6c7d", "#9aa5b1"

_NAMES_BY_COLOUR = {
    BLUE: ("forward", "compute", "weights"),
    ORANGE: ("backward", "input_gradient", "activations", "transfer", "tensor traffic"),
    TEAL: ("weight_gradient", "all-gather", "gradients", "expert traffic"),
    YELLOW: ("logits", "context traffic", "offload", "fetch", "flush"),
    SKY: ("recompute", "copy", "pack", "unpack", "copies", "weight_copies"),
    PURPLE: ("optimizer", "optimizer_state"),
    RED: ("reduce", "reduce-scatter", "sync", "data traffic"),
    PINK: ("gather", "all-reduce", "inputs"),
    SLATE: ("send", "pipeline traffic"),
    GREY: ("overhead", "host", "buffers", "communication"),
    RULE: ("bubble", "idle"),
}
_COLOURS = {name: colour for colour, names in _NAMES_BY_COLOUR.items() for name in names}


def palette(names: Iterable[str]) -> dict[str, str]:
    """A name has the same colour in every picture. Unknown names take the colours left over."""
    wanted = dict.fromkeys(names)
    known = {name: colour for name, colour in _COLOURS.items() if name in wanted}
    spare = [c for c in _NAMES_BY_COLOUR if c not in known.values()] or list(_NAMES_BY_COLOUR)
    others = [name for name in wanted if name not in known]
    return known | {name: spare[at % len(spare)] for at, name in enumerate(others)}
