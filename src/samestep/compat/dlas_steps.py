"""DL-Art-School's steps and their losses."""

import math
from collections.abc import Callable

from samestep.compat.dlas_file import NEEDED, Section
from samestep.compat.dlas_injectors import Graph, read_injector, timing
from samestep.compat.dlas_networks import Entry

_GRADIENT_PENALTY = 10
_LOG_NAMES = ("loss", "weight", "lr", "step")


def read_injectors(given: Section, graph: Graph) -> dict[str, Entry]:
    return {name: entry for name, section in given.sections() if (entry := read_injector(section, graph))}


def read_step(given: Section, graph: Graph) -> Entry:
    given.without_effect("check_grads_for_nan", why="an update with any value that is not finite is always skipped.")
    given.without_effect("step_outputs", why="a step passes on just the names that later ones read.")
    given.without_effect("loss_log_buffer", why="a log line holds the means since the line before.")
    trains = given.names("training", NEEDED if "losses" in given else None)
    phase = timing(given) | given.renamed(requires="requires")
    phase["injectors"] = read_injectors(given.section("injectors"), graph)
    # An optimiser's window holds back the update, and the step still runs for its outputs.
    window = timing(given.section("optimizer_params"))
    losses: dict[str, Entry] = {}
    folded: dict[int, Entry] = {}
    for name, section in given.section("losses").sections():
        common = timing(section) | {"weight": section.get("weight", float, NEEDED)}
        read = _own if section.own_code("type") else section.choose("type", _LOSSES, "loss")
        if read is None or (entry := read(section, graph, trains[0] if trains else "")) is None:
            continue
        source = graph.folded.get(entry["in"]) if entry["type"] == "direct" else None
        if entry.pop("inverted", False):
            common["weight"] *= -1
        entry = _within(_within({**entry, **common}, source or {}), window)
        if source is not None and (first := folded.setdefault(id(source), entry)) is not entry:
            if {**first, "in": None} != {**entry, "in": None}:
                section.problem("weight", "the two terms of a diffusion are one loss here. Give them equal keys.")
            continue
        losses[f"{name}_" if name in _LOG_NAMES else name] = entry | _without_timing(source or {})
    return phase | ({"trains": trains, "losses": losses} if losses else {})


def _within(entry: Entry, window: Entry) -> Entry:
    narrowers: dict[str, Callable[[int, int], int]] = {"after": max, "before": min, "every": math.lcm}
    for key in (key for key in narrowers if key in window):
        entry[key] = narrowers[key](window[key], entry[key]) if key in entry else window[key]
    return entry


def _without_timing(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if key not in ("after", "before", "every")}


def _pair(given: Section) -> list[str]:
    return [given.get("fake", str, NEEDED), given.get("real", str, NEEDED)]


def _criterion(given: Section) -> Entry:
    given.only("criterion", ["l1", "l2"])
    return given.renamed(criterion="criterion")


def _own(given: Section, graph: Graph, trained: str) -> Entry:
    """The script's losses name their state under NAME_key, `real` and `fake`."""
    rest = given.rest()
    inputs = {
        key.removesuffix("_key"): rest.pop(key) for key in list(rest) if key.endswith("_key") or key in ("real", "fake")
    }
    graph.names.update(map(str, inputs.values()) if graph.has_own_data else ())
    return {"type": given.own_code("type"), "in": inputs or None, **rest}


def _direct(given: Section, graph: Graph, trained: str) -> Entry:
    entry = {"type": "direct", "in": given.get("key", str, NEEDED), "inverted": given.get("inverted", bool)}
    return entry | given.renamed(ramp="annealing_termination_step")


def _pix(given: Section, graph: Graph, trained: str) -> Entry:
    return {"type": "pix", "in": _pair(given), **_criterion(given)}


def _feature(given: Section, graph: Graph, trained: str) -> Entry:
    given.only("which_model_F", ["vgg"])
    network = graph.add_network(
        "features", {"type": "vgg19_features", "frozen": True, "weights": given.file("load_path")}
    )
    return {"type": "feature", "network": network, "in": _pair(given), **_criterion(given)}


def _gan(given: Section, network: str) -> Entry:
    given.only("gan_type", ["gan", "ragan"])
    entry = {"network": network, "in": _pair(given), "relativistic": given.get("gan_type") == "ragan"}
    return entry | given.renamed(noise="noise") | ({"floor": floor} if (floor := given.get("min_loss", float)) else {})


def _generator_gan(given: Section, graph: Graph, trained: str) -> Entry:
    return {"type": "generator_gan", **_gan(given, given.get("discriminator", str, NEEDED))}


def _discriminator_gan(given: Section, graph: Graph, trained: str) -> Entry:
    penalty = {"gradient_penalty": _GRADIENT_PENALTY} if given.get("gradient_penalty", bool) else {}
    return {"type": "discriminator_gan", **_gan(given, trained), **penalty}


def _translational(given: Section, graph: Graph, trained: str) -> Entry | None:
    given.skip("patch_size", "overlap")  # they follow from the patch and its image
    for key, value in {"criterion": "l1", "generator_output_index": 0, "detach_fake": False}.items():
        given.only(key, [value])
    output, patches = given.get("real", str, NEEDED), given.names("fake", NEEDED)
    network = given.get("generator", str, NEEDED)
    if len(patches) != 1 or patches[0] not in graph.wholes:
        given.problem("fake", "this must be the 'out' of one image_patch injector.")
        return None
    return {"type": "translational", "network": network, "in": [output, patches[0], graph.wholes[patches[0]]]}


_LOSSES: dict[str, Callable[[Section, Graph, str], Entry | None]] = {
    "direct": _direct,
    "pix": _pix,
    "feature": _feature,
    "generator_gan": _generator_gan,
    "discriminator_gan": _discriminator_gan,
    "translational": _translational,
}
