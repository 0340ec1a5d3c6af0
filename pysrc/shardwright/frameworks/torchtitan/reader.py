"""A torchtitan launch of any release."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shardwright.frameworks.reading.arguments import parse_arguments
from shardwright.frameworks.reading.launchers import RUN_SCRIPTS
from shardwright.frameworks.reading.ledger import Ledger
from shardwright.frameworks.reading.reading import Reader, Reading
from shardwright.frameworks.reading.sources import Command, Sources, Unknown
from shardwright.frameworks.torchtitan.edits import edits
from shardwright.frameworks.torchtitan.models import model_of
from shardwright.frameworks.torchtitan.options import (
    Options,
    is_torchtitan,
    options_of,
)
from shardwright.frameworks.torchtitan.recipe_file import EVEN_ROUTER
from shardwright.frameworks.torchtitan.settings import (
    read_settings,
)
from shardwright.job.framework import Framework, load_framework
from shardwright.job.setup import chain_of
from shardwright.models.transformer import load_model


def _read(sources: Sources) -> Reading:
    options, command = options_of(sources), sources.command
    outer = Ledger(options.keys, options.source, sources.said)
    model = _model(outer, options)
    _read_launcher(outer, options, command)
    priced = sources.said.get("model") or model
    chain = chain_of(load_model(priced)) if priced else None
    ledger = read_settings(options, sources.said, chain, outer.settings.pop("gpus", None))
    settings = ledger.settings
    settings |= outer.settings
    ledger.unknown |= {n: why for n, why in outer.unknown.items() if settings.get(n) is None}
    ledger.skip(f"{options.key('model')}.{name}" for name in ("name", "flavor"))
    if chain and chain.tower_layers and "model" not in sources.said:
        settings |= {"encoder_tokens": 0, "frozen": "tower"}
        ledger.notes.append("It builds no vision tower, whose idle weights are counted here.")
    settings["framework"] = _framework(options.release)
    reading = ledger.reading("torchtitan", model, partial(edits, options))
    loose = parse_arguments(command.arguments if command else ()).positional
    unseen = [line for line in options.skipped if line != EVEN_ROUTER]
    unseen += [word for word in loose if isinstance(word, Unknown)]  # which may hold any flags
    return replace(reading, unread=(*reading.unread, *unseen))


def _model(ledger: Ledger, options: Options) -> Any:
    key = options.key("model")
    ledger.value(key, None, "model")
    family = str(ledger.value(f"{key}.name", "llama3", "model"))
    flavor = str(ledger.value(f"{key}.flavor", "debugmodel", "model"))
    if "model" in ledger.unknown:
        return None
    if (model := model_of(family, flavor)) is None:
        named = f"{family} {flavor}" if f"{key}.flavor" in ledger.keys else family
        ledger.ask("model", f"{named} is none of the models that are known of torchtitan")
    return model


def _read_launcher(ledger: Ledger, options: Options, command: Command | None) -> None:
    ledger.count_gpus(command)
    environment = command.environment if command else {}
    ledger.read_allocator(command)
    is_script = command is not None and Path(command.program).name in RUN_SCRIPTS
    if is_script:
        ledger.settings["gpus"] = Ledger(environment, ledger.source).count("NGPU", 8)
        if isinstance(count := environment.get("NGPU"), Unknown):
            del ledger.settings["gpus"]
            ledger.ask("gpus", f"NGPU {count}")
    if is_script or (not command and "expandable_segments:True" in options.usage):
        ledger.settings["expandable_segments"] = True


def _framework(release: int) -> Framework:
    """The profile has the rules of the export's release. Earlier ones could do more."""
    profile = load_framework("torchtitan")
    more: dict[str, Any] = {"zero_stages": (*profile.rules.zero_stages, 1)} if release == 4 else {}
    if release < 3:
        more = dict.fromkeys(("recompute_layers", "expert_tp", "optimizer_in_backward"), True)
        more["ep_at_least_tp"] = False
    if release in (2, 3):
        more["losses"] = ("fused", "plain")
    return profile.replace(rules=profile.rules.replace(**more))


READER = Reader(is_torchtitan, _read)
