"""DL-Art-School's injectors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep.compat.dlas_file import NEEDED, Section
from samestep.compat.dlas_networks import Entry, read_network

_CORNERS = ("", "_top_right", "_bottom_left", "_bottom_right")


@dataclass
class Graph:
    """What the translation of a part needs to know of those before it."""

    networks: dict[str, Entry]
    names: set[str]
    has_parts: bool
    """Whether a batch is cut into micro-batches."""
    folded: dict[str, Entry] = field(default_factory=dict)
    """State that held a loss for `direct` to take the mean of, and the loss that computes it here."""
    wholes: dict[str, str] = field(default_factory=dict)
    """For each patch, the image that it was cut from."""
    has_own_data: bool = False
    """Then the data's names are known only as far as something reads them."""

    def add_network(self, name: str, entry: Entry) -> str:
        """Under a free name, unless an equal one is there."""
        while self.networks.setdefault(name, entry) != entry:
            name += "_"
        return name


def timing(given: Section) -> Entry:
    values = {key: given.get(key, int, least=least) for key, least in (("after", -1), ("before", -1), ("every", 1))}
    return {key: value for key, value in values.items() if value is not None and value >= 0}


def read_injector(given: Section, graph: Graph) -> Entry | None:
    """None if it has no counterpart, or lives on in a loss."""
    if graph.has_parts:
        given.only("no_accum", [False], "Every micro-batch runs the same injectors. Remove the key.")
    given.skip("no_accum")
    only = [mode for mode in ("train", "eval") if given.get(mode, bool)]
    common = (
        timing(given) | ({"only": only[0]} if only else {}) | ({"grad": False} if given.get("no_grad", bool) else {})
    )
    outputs = [name for key in ("out", "out_key_x_start") for name in given.names(key)]
    graph.names.update(outputs)
    read = _own if given.own_code("type") else given.choose("type", _INJECTORS, "injector")
    entry = read(given, graph) if read else None
    if entry is None:
        for name in outputs:
            graph.folded.get(name, {}).update({key: common[key] for key in common.keys() - {"grad"}})
    return entry and entry | common


def _own(given: Section, graph: Graph) -> Entry:
    return {"type": given.own_code("type"), **given.renamed(**{"in": "in", "out": "out"}), **given.rest()}


def _inputs(given: Section) -> tuple[list[str], Entry]:
    """The state names, and the values that stand among them. The script takes the text None for one."""
    listed = value if isinstance(value := given.get("in", object, []), list) else [value]
    fixed = {
        n: None if item == "None" else item for n, item in enumerate(listed) if item == "None" or type(item) is not str
    }
    return [item for n, item in enumerate(listed) if n not in fixed], {"literals": fixed} if fixed else {}


def _generator(given: Section, graph: Graph) -> Entry:
    network, out = given.get("generator", str, NEEDED), given.get("out", object, NEEDED)
    inputs, literals = _inputs(given)
    graph.names.update(inputs if graph.has_own_data else ())
    entry = (
        {"type": "call", "network": network, "in": inputs, "out": out}
        | literals
        | given.renamed(method="method", args="args")
    )
    entry |= {} if given.get("grad", bool, True) else {"grad": False, "mode": "eval"}
    entry |= {} if given.get("fp16", bool, True) else {"autocast": False}
    # Three networks return their own losses there, and other things here.
    kind, outputs = graph.networks.get(network, {}).get("type") if "method" not in entry else None, given.names("out")
    if kind == "byol" and outputs:
        entry["out"] = [f"{outputs[0]}_predictions", f"{outputs[0]}_targets"]
        graph.folded[outputs[0]] = {"type": "byol", "in": entry["out"]}
    elif kind == "speech_vae" and outputs:
        error, commitment, reconstruction = [*outputs, None, None][:3]
        entry["out"] = [reconstruction or f"{error}_reconstruction", None, commitment]
        graph.folded[outputs[0]] = {"type": "mel_mse", "in": [entry["out"][0], *inputs]}
    elif kind == "music_quantizer":
        entry["out"] = [None, None, *outputs]
    return entry


def _image_patch(given: Section, graph: Graph) -> Entry:
    whole, out = given.get("in", str, NEEDED), given.get("out", str, NEEDED)
    graph.wholes[out] = whole
    graph.names.update(corners := [out + corner for corner in _CORNERS])
    return {"type": "image_patch", "size": given.get("patch_size", int, NEEDED), "in": whole, "out": corners}


def diffusion_keys(given: Section, graph: Graph, like: str) -> Entry:
    """What the loss and the sampler have in common."""
    betas, arguments = given.section("beta_schedule"), given.section("diffusion_args")
    for key, value in {"model_mean_type": "epsilon", "model_var_type": "learned_range", "loss_type": "mse"}.items():
        arguments.only(key, [value])
    process = {"type": "diffusion_process", "rescale_time": arguments.get("rescale_timesteps", bool, False)}
    process |= given.form(spacing="dlas")
    process |= betas.renamed(schedule="schedule_name", timesteps="num_diffusion_timesteps")
    conditions = given.section("model_input_keys").renamed(condition="low_res", strengths="corruption_factor")
    network = given.get("generator", str, NEEDED)
    return {"network": network, "process": graph.add_network("process", process), "in": [like, *conditions.values()]}


def _diffusion(given: Section, graph: Graph) -> None:
    given.only("sampler_type", ["uniform"])
    loss = {"type": "diffusion", **diffusion_keys(given, graph, given.get("in", str, NEEDED))}
    if implied := given.get("out_key_x_start", str):
        loss["out"] = {"implied": implied}
    graph.folded[given.get("out", str, NEEDED)] = loss
    if bound := given.get("out_key_vb_loss", str):
        graph.folded[bound] = loss  # one loss holds both terms


def read_sampler(given: Section, graph: Graph) -> Entry:
    given.skip("output_batch_size", "output_scale_factor", "undo_n1_to_1")  # samples are as `hq` is
    given.only("noise_type", ["random", "zero", "fixed"])
    entry = {"type": "diffusion_sampler", **diffusion_keys(given, graph, "hq"), "out": given.get("out", str, "sample")}
    entry |= given.renamed(steps="respaced_timestep_spacing", start="noise_type", ema="use_ema")
    if "use_ema" not in given and given.get("use_ema_model", bool):
        given.warn("use_ema_model", "is not read by the script, whose key is use_ema. Here it is taken for that.")
        entry["ema"] = True
    given.skip("use_ema_model")
    return entry | ({"method": "ddim"} if given.get("use_ddim", bool) else {})


def _mel(given: Section, graph: Graph) -> Entry:
    sizes = given.renamed(fft="filter_length", hop="hop_length", window="win_length", bands="n_mel_channels")
    sizes |= given.renamed(min_frequency="mel_fmin", max_frequency="mel_fmax", sample_rate="sampling_rate")
    sizes |= given.renamed(normalize_window="normalize", rescale="true_normalization")
    sizes |= {"band_scales_file": given.file("mel_norm_file")} if "mel_norm_file" in given else {}
    network = graph.add_network("log_mel", {"type": "log_mel", "window": 1024, **sizes})
    return {"type": "call", "network": network, **_in_and_out(given)}


def _discrete_token(given: Section, graph: Graph) -> Entry:
    name, file = given.get("dvae_name", str, "dvae"), given.file("dvae_config", NEEDED)
    entry: Entry = {}
    if file is not None:
        other = Section.read(Path(file), given.report)
        entry = read_network(name, described := other.section("networks").section(name), other.section("path"), 1)[name]
        described.finish()
        if "weights" not in entry:
            given.problem("dvae_config", f"that file has no path.pretrain_model_{name}, so the codes would be random.")
    network = graph.add_network(f"{name}_codes", {**entry, "frozen": True, "after": None})
    return {"type": "discrete_token", "network": network, **_in_and_out(given)}


def _for_each(given: Section, graph: Graph) -> Entry | None:
    read = given.choose("subtype", {key: _INJECTORS[key] for key in _FOR_SLICES}, "injector")
    if (inner := read(given, graph) if read else None) is None:
        return None
    own: Entry = {key: inner.pop(key) for key in ("in", "out", "grad", "autocast") if key in inner}
    return {"type": "for_each", "injector": inner, **own}


def _in_and_out(given: Section) -> dict[str, Any]:
    return {key: given.get(key, str, NEEDED) for key in ("in", "out")}


_FOR_SLICES = ("generator", "torch_mel_spectrogram", "discrete_token")
_INJECTORS: dict[str, Callable[[Section, Graph], Entry | None]] = {
    "generator": _generator,
    "image_patch": _image_patch,
    "gaussian_diffusion": _diffusion,
    "gaussian_diffusion_inference": read_sampler,
    "torch_mel_spectrogram": _mel,
    "discrete_token": _discrete_token,
    "for_each": _for_each,
}
