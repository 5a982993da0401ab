"""DL-Art-School's networks, and the files that they start from."""

from collections.abc import Callable
from typing import Any

from samestep.compat.dlas_file import NEEDED, Section

Entry = dict[str, Any]

# What `checkpointing_enabled` recomputes.
RECOMPUTED = {"rrdb": ["body.*"], "diffusion_unet": ["input_blocks.*", "middle_block", "output_blocks.*"]}
_MUSIC_SIZES = {
    "bands": "op_dim",
    "width": "dim",
    "codes": "num_classes",
    "blocks": "enc_depth",
    "layers": "head_depth",
}
_BACKBONES = {name: name for name in ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")}
_BACKBONES["resnet52"] = "resnet50"  # so the script calls it


def read_network(name: str, given: Section, paths: Section, scale: int) -> dict[str, Entry]:
    """Its entry, after that of a network which it wraps."""
    given.only("type", ["generator", "discriminator"])
    given.without_effect("wandb_debug", why="log.grad_norms and options.pictures show what goes on in a network.")
    common: Entry = given.renamed(after="after") | ({} if given.get("trainable", bool, True) else {"frozen": True})
    prefix = paths.get(f"pretrain_base_path_{name}", str)
    if file := paths.file(f"pretrain_model_{name}"):
        common["weights"] = {"path": file, "prefix": prefix, "strict": paths.get("strict_load", bool, True)}
    key = _model_key(given)
    arguments = (
        given.section(nested) if (nested := next((k for k in ("args", "kwargs") if k in given), None)) else given
    )
    if own := given.own_code(key):
        return {name: {"type": own, **arguments.rest(), **common}}
    if (read := given.choose(key, _MODELS, "network")) is None:
        arguments.rest()
        return {name: common}
    entry = read(arguments, scale) | common
    if "backbone" not in entry:
        return {name: entry}
    return {f"{name}_backbone": entry["backbone"], name: entry | {"backbone": f"{name}_backbone"}}


def _model_key(given: Section) -> str:
    return next((key for key in ("which_model_G", "which_model_D") if key in given), "which_model")


def _rrdb(given: Section, scale: int) -> Entry:
    for key, value in {"in_nc": 3, "out_nc": 3, "initial_stride": 1}.items():
        given.only(key, [value])
    given.skip("blocks_per_checkpoint")  # it changes only the memory used; here each block is recomputed alone
    return (
        {"type": "rrdb", "scale": scale}
        | given.form(form="dlas")
        | given.renamed(width="nf", blocks="nb", growth="gc", scale="scale")
    )


def _discriminator(norm: str) -> Callable[[Section, int], Entry]:
    def read(given: Section, scale: int) -> Entry:
        given.only("in_nc", [3])
        given.skip("scale")
        return {"type": "vgg_discriminator", "norm": norm} | given.renamed(
            width="nf", size="image_size", extra_stage="extra_conv"
        )

    return read


def _unet(given: Section, scale: int) -> Entry:
    given.skip("image_size")
    given.only("use_scale_shift_norm", [True])
    given.only("num_heads_upsample", [-1])
    channels = given.get("in_channels", int, 3)
    given.only("out_channels", [2 * channels])
    sizes = given.renamed(width="model_channels", blocks="num_res_blocks", attention="attention_resolutions")
    return {
        "type": "diffusion_unet",
        "channels": channels,
        "condition_channels": channels + given.get("num_corruptions", int, 0),
        "multipliers": given.numbers("channel_mult", int, [1, 2, 4, 8]),
        "heads": given.get("num_heads", int, 1),
        **given.form(form="dlas"),
    } | (sizes | given.renamed(dropout="dropout"))


def _speech_vae(given: Section, scale: int) -> Entry:
    given.skip("record_codes")  # code use is always logged
    for key, value in {"positional_dims": 1, "num_layers": 2, "kernel_size": 3, "use_transposed_convs": False}.items():
        given.get(key, type(value), NEEDED)  # the script's defaults make another network
        given.only(key, [value])
    given.only("normalization", [])
    return {
        "type": "speech_vae",
        "bands": given.get("channels", int, NEEDED),
        "width": given.get("hidden_dim", int, NEEDED),
        "blocks": given.get("num_resnet_blocks", int, 0),
        "codes": given.get("num_tokens", int, NEEDED),
        "code_width": given.get("codebook_dim", int, NEEDED),
        **given.form(form="dlas", revive_below=0),
    }


def _music_quantizer(given: Section, scale: int) -> Entry:
    sizes = {ours: given.get(theirs, int, NEEDED) for ours, theirs in _MUSIC_SIZES.items()}
    sizes |= given.renamed(rounds="class_seq_len", dropout="dropout", cooling="temp_decay")
    sizes |= given.renamed(start_temperature="max_temp", end_temperature="min_temp")
    return {"type": "music_quantizer", "form": "dlas", **sizes}


def _byol(given: Section, scale: int) -> Entry:
    given.skip("image_size")
    subnet = given.section("subnet")
    if own := subnet.own_code(_model_key(subnet)):
        given.without_effect("hidden_layer", why="your backbone's own result is taken.")
        return {"type": "byol", "backbone": {"type": own, **subnet.rest()}}
    subnet.only("pretrained", [False], "Give the backbone a file with --set options.networks.NAME_backbone.weights=.")
    layer = given.get("hidden_layer", str, "avgpool")
    model = subnet.choose(_model_key(subnet), _BACKBONES, "backbone")
    backbone = {"type": "timm_backbone", "model": model, "layer": None if layer == "avgpool" else layer}
    return {"type": "byol", "backbone": backbone}


_MODELS: dict[str, Callable[[Section, int], Entry]] = {
    "RRDBNet": _rrdb,
    "discriminator_vgg_128": _discriminator("batch"),
    "discriminator_vgg_128_gn": _discriminator("group"),
    "unet_diffusion": _unet,
    "lucidrains_dvae": _speech_vae,
    "instrument_quantizer": _music_quantizer,
    "byol": _byol,
}
