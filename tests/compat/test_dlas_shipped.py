"""Option files with the keys and values of DL-Art-School's ten training recipes."""

import numpy as np
import pytest
from PIL import Image

import harness
import samestep
from samestep.compat.dlas import translate
from samestep.fileio import yaml_text
from upstream_cases import job_of

ADAM = {"lr": 2e-4, "weight_decay": 0, "beta1": 0.9, "beta2": 0.99}
LARS = {"optimizer": "lars", "optimizer_params": {"lr": 0.2, "weight_decay": 1.5e-6, "momentum": 0.9}}
LARS["optimizer_params"]["lars_coefficient"] = 0.001
HALVING = {"default_lr_scheme": "MultiStepLR", "gen_lr_steps": [140000, 180000], "lr_gamma": 0.5}
COSINE = {"default_lr_scheme": "CosineAnnealingLR_Restart", "T_period": [120000] * 3, "warmup": 10000}
COSINE |= {"eta_min": 0.01, "restarts": [140000, 280000], "restart_weights": [0.5, 0.25]}
TILES = {"name": "tiles", "mode": "single_image_extensible", "paths": "train", "target_size": 128, "scale": 4}
TILES |= {"force_multiple": 1, "strict": False}
FOLDER = {"mode": "imagefolder", "paths": "train", "target_size": 64, "scale": 1}
WHOLE = {"name": "val", "mode": "fullimage", "dataroot_GT": "val", "scale": 4}
RRDB = {"which_model_G": "RRDBNet", "in_nc": 3, "out_nc": 3, "initial_stride": 1, "nf": 64, "nb": 23, "scale": 4}
RRDB |= {"blocks_per_checkpoint": 3}
CRITIC = {"type": "discriminator", "which_model_D": "discriminator_vgg_128_gn", "scale": 2, "nf": 64, "in_nc": 3}


def call(reads, writes, **more):
    return {"type": "generator", "generator": "generator", "in": reads, "out": writes, **more}


def direct(*keys):
    return {key: {"type": "direct", "key": key, "weight": 1} for key in keys}


def pixels(real, criterion="l1"):
    return {"pix": {"type": "pix", "weight": 0.05, "criterion": criterion, "real": real, "fake": "gen"}}


def patches(prefix):
    sizes = {"lq": 24, "hq": 96}
    return {n: {"type": "image_patch", "patch_size": size, "in": n, "out": prefix + n} for n, size in sizes.items()}


def file(data, network, injectors, losses, visuals, *, val=None, step=None, train=HALVING, **more):
    step = {"training": "generator", "optimizer_params": ADAM, "injectors": injectors, "losses": losses} | (step or {})
    return {
        "name": "shipped",
        "model": "extensibletrainer",
        "scale": 4,
        "gpu_ids": [0],
        "fp16": False,
        "start_step": -1,
        "checkpointing_enabled": True,
        "use_tb_logger": True,
        "wandb": False,
        "datasets": {"train": {"n_workers": 2, "batch_size": 16, **data}, "val": val},
        "networks": {"generator": {"type": "generator", **network}},
        "path": {"strict_load": True},
        "steps": {"generator": step},
        "train": {"niter": 500000, "warmup_iter": -1, "mega_batch_factor": 1, "val_freq": 2000, **train},
        "eval": {"output_state": "gen"},
        "logger": {"print_freq": 30, "save_checkpoint_freq": 1000, "visuals": visuals, "visual_debug_rate": 100},
    } | more


def gan(data, network, critic, keys, *, patched=False, val=WHOLE):
    """The critic's rate stands outside optimizer_params, as in all three of them."""
    (small, large), own = (("glq", "ghq"), ("dlq", "dhq")) if patched else (("lq", "hq"),) * 2
    pair = {"weight": 1, "real": large, "fake": "gen"}
    losses = pixels(large) | {
        "feature": {"type": "feature", "after": 80000, "which_model_F": "vgg", "criterion": "l1", **pair},
        "gan": {"type": "generator_gan", "after": 100000, "discriminator": "critic", **keys, **pair},
    }
    if patched:
        losses["shift"] = {"type": "translational", "after": 80000, "weight": 2, "criterion": "l1", "real": "gen"}
        losses["shift"] |= {"generator": "generator", "generator_output_index": 0, "detach_fake": False}
        losses["shift"] |= {"patch_size": 96, "overlap": 64, "fake": [small]}
    injectors = (patches("g") if patched else {}) | {"enlarge": call(small, "gen")}
    made = file(data, network, injectors, losses, ["gen", "hq", small], val=val)
    telling = {"type": "discriminator_gan", "weight": 1, "real": own[1], "fake": "dgen", **keys}
    step = {"training": "critic", "after": 100000, **ADAM}
    step["injectors"] = (patches("d") if patched else {}) | {"enlarge": call(own[0], "dgen", grad=False)}
    step["losses"] = {"gan": telling | ({"gradient_penalty": True} if "noise" in keys else {})}
    return made | {"networks": made["networks"] | {"critic": critic}, "steps": {"critic": step} | made["steps"]}


def diffusion():
    data = FOLDER | {"name": "tiles", "rgb_n1_to_1": True, "target_size": 256, "scale": 2, "corruption_blur_scale": 1}
    data |= {"fixed_corruptions": ["jpeg-broad", "gaussian_blur"], "random_corruptions": ["none"]}
    data |= {"num_corrupts_per_image": 1, "corrupt_before_downsize": False}
    sizes = {"image_size": 256, "in_channels": 3, "num_corruptions": 2, "model_channels": 192, "out_channels": 6}
    sizes |= {"num_res_blocks": 2, "attention_resolutions": [8, 16], "dropout": 0, "channel_mult": [1, 1, 2, 2, 4, 4]}
    sizes |= {"num_heads": 4, "num_heads_upsample": -1, "use_scale_shift_norm": True}
    process = {
        "generator": "generator",
        "beta_schedule": {"schedule_name": "linear", "num_diffusion_timesteps": 4000},
        "diffusion_args": {"model_mean_type": "epsilon", "model_var_type": "learned_range", "loss_type": "mse"},
        "model_input_keys": {"low_res": "lq", "corruption_factor": "corruption_entropy"},
    }
    noising = {"type": "gaussian_diffusion", "in": "hq", "sampler_type": "uniform", "out": "loss", **process}
    noising |= {"out_key_vb_loss": "bound", "out_key_x_start": "implied"}
    sampler = {"type": "gaussian_diffusion_inference", "use_ema_model": True, "output_batch_size": 8, **process}
    sampler |= {"output_scale_factor": 2, "respaced_timestep_spacing": 50, "undo_n1_to_1": True, "out": "sample"}
    fid = {"type": "sr_diffusion_fid", "for": "generator", "batch_size": 8, "diffusion_params": sampler}
    fid["dataset"] = data | {"paths": "val", "random_seed": 1234}
    made = file(
        *(data, {"which_model_G": "unet_diffusion", "args": sizes}, {"noising": noising}, direct("loss", "bound")),
        ["implied", "hq", "lq"],
        step={"optimizer": "adamw"},
        train=HALVING | {"mega_batch_factor": 32, "ema_rate": 0.999},
        scale=1,
        force_start_step=-1,
        eval={"evaluators": {"fid": fid}},
    )
    return made | {"logger": made["logger"] | {"reverse_n1_to_1": True, "reverse_imagenet_norm": False}}


def views(inner, **keys):
    data = FOLDER | {"skip_lq": True} | inner
    return {"mode": "byol_dataset", "crop_size": 224, "key1": "hq", "key2": "hq", "dataset": data, **keys}


def tacotron():
    names = ["padded_text", "input_lengths", "padded_mel", "output_lengths"]
    loss = {"type": "nv_tacotron2_loss", "weight": 1, "mel_target_key": "padded_mel", "mel_output_key": "mel"}
    loss |= {"mel_output_postnet_key": "refined", "gate_target_key": "padded_gate", "gate_output_key": "gate"}
    data = {"mode": "nv_tacotron", "path": "lines.txt"}
    made = file(
        *(data | {"name": "lj"}, {"which_model_G": "nv_tacotron2", "args": {"prenet_dim": 256}}),
        *({"speak": call(names, ["mel", "refined", "gate", "alignments"])}, {"speech": loss}, ["mel", "padded_mel"]),
        step={"optimizer": "adamw", "clip_grad_eps": 1.0},
        eval={"evaluators": {"val": {"type": "mel", "for": "generator", "batch_size": 16, "dataset": data}}},
    )
    return made | {"model": None, "scale": None, "logger": made["logger"] | {"is_mel_spectrogram": True}}


PLAIN_GAN = {"gan_type": "gan", "noise": 0.004}
FLOW = {"which_model_G": "srflow", "nf": 64, "K": 16, "train_RRDB": False, "flow": {"L": 3, "fea_up-1": True}}
GAUSSIAN = {"for": "generator", "type": "flownet_gaussian", "batch_size": 2, "dataset": {"paths": "val", "scale": 4}}
POINTS = {"for": "generator", "type": "single_point_pair_contrastive_eval", "similar_set_args": {"size": 256}}
FILES = {
    "esrgan": gan(TILES, RRDB, CRITIC | {"image_size": 96}, PLAIN_GAN, patched=True),
    "esrgan-reference": gan(TILES, RRDB, CRITIC | {"which_model_D": "discriminator_vgg_128"}, {"gan_type": "ragan"}),
    "rrdb": file(
        *(TILES | {"eval": False, "num_corrupts_per_image": 0}, RRDB, {"enlarge": call("lq", "gen")}, pixels("hq")),
        ["gen", "hq", "lq"],
        val=WHOLE | {"force_multiple": 16},
        distortion="sr",
        scale=2,
        start_step=0,
    ),
    "diffusion": diffusion(),
    "byol": file(
        views({}, normalize=True),
        {"which_model_G": "byol", "image_size": 256, "hidden_layer": "avgpool"}
        | {"subnet": {"which_model_G": "resnet52", "pretrained": False}},
        *({"both": call(["aug1", "aug2"], "loss")}, direct("loss"), ["hq", "aug1", "aug2"]),
        step=LARS,
        train=COSINE,
        scale=1,
        start_step=0,
        eval={"output_state": "loss"},
    ),
    "srflow": file(
        *(TILES | {"num_corrupts_per_image": 0}, FLOW),
        {
            "encode": call(["hq", "lq", "None", "None", False], ["z", "nll"]),
            "show": call(["None", "lq", "None", 0.4, True], ["gen"], every=50),
        },
        *(direct("nll"), ["gen", "hq", "lq"]),
        eval={"evaluators": {"gaussian": GAUSSIAN}, "output_state": "eval_gen"},
    ),
    "glean": gan(
        *(FOLDER | {"scale": 8}, {"which_model_G": "glean", "nf": 64, "latent_bank_pretrained_weights": "bank.pth"}),
        *(CRITIC | {"extra_conv": True, "image_size": 256}, PLAIN_GAN),
        val=None,
    ),
    "vqvae": file(
        *(FOLDER, {"which_model_G": "vqvae", "kwargs": {"in_channel": 3, "channel": 128}}),
        *({"code": call("hq", ["gen", "commitment"], train=True)}, pixels("hq", "l2") | direct("commitment")),
        ["gen", "hq", "cropped"],
        val=WHOLE | {"scale": 1, "min_tile_size": 32, "force_multiple": 16},
        eval={"output_state": "gen", "injectors": {"code": call("hq", ["gen", "commitment"])}},
    ),
    "segformer": file(
        views({"fetch_alt_image": False, "normalize": "imagenet"}),
        {"which_model_G": "pixel_local_byol", "hidden_layer": "tail", "subnet": {"which_model_G": "segformer"}},
        *({"one": call("aug1", "loss")}, direct("loss"), ["hq", "aug1"]),
        step=LARS,
        train=COSINE,
        eval={"output_state": "loss", "evaluators": {"points": POINTS}},
    ),
    "tacotron": tacotron(),
}
# What the user supplies, in place of the script's own.
SUPPLIED = {
    "srflow": {"srflow": "Flow"},
    "glean": {"glean": "Enlarger"},
    "vqvae": {"vqvae": "Autoencoder"},
    "segformer": {"pixel_local_byol": "SelfTaught"},
    "tacotron": {"nv_tacotron": "Speech", "nv_tacotron2": "Speaker", "nv_tacotron2_loss": "speech_loss"},
}
THIN_RRDB = [f"networks.generator.{key}" for key in ("width=8", "growth=4", "blocks=1")]
THIN_GAN = ["networks.critic.width=8", "networks.features.pretrained=false", "networks.features.layers=[conv1_2]"]
SMALLER = {
    "esrgan": THIN_RRDB + THIN_GAN,
    "esrgan-reference": THIN_RRDB + THIN_GAN,
    "rrdb": THIN_RRDB,
    "diffusion": [
        *("networks.generator.width=8", "networks.generator.blocks=1", "dataset.size=32", "val_dataset.size=32"),
        *("evaluators.fid.features=random", "phases.evaluation.injectors.fid.steps=2"),
    ],
    "byol": ["networks.generator_backbone.model=test_resnet", "networks.generator.hidden=8", "dataset.size=32"],
    "glean": THIN_GAN,
}


def replaced(value, parts):
    if isinstance(value, dict):
        return {key: replaced(item, parts) for key, item in value.items()}
    return f"{harness.TASKS}/dlas_parts.py:{parts[value]}" if isinstance(value, str) and value in parts else value


@pytest.fixture
def translated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("one\ntwo\nthree\n")
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 36, 40, 3), dtype=np.uint8)):
        (folder := tmp_path / ("val" if number < 2 else "train") / "picture").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")

    def go(values):
        (tmp_path / "options.yml").write_text(yaml_text.dump(values))
        return translate(["-opt", "options.yml"], 1)

    return go


@pytest.mark.parametrize("name", SUPPLIED)
def test_one_message_lists_what_the_user_must_supply(name, translated):
    with pytest.raises(samestep.InputError) as caught:
        translated(FILES[name])
    problems = str(caught.value).splitlines()[1:]
    assert {problem.split("'")[1] for problem in problems} == SUPPLIED[name].keys()
    assert all("Supply it as" in problem and "file.py:Name" in problem for problem in problems)


@pytest.mark.parametrize(("name", "start"), [*((name, None) for name in FILES), ("esrgan", 99999), ("glean", 99999)])
def test_it_takes_two_steps(name, start, translated, tmp_path):
    values = replaced(FILES[name], SUPPLIED.get(name, {})) | ({"start_step": start} if start else {})
    first = values["start_step"] + 1
    small = [f"steps={first + 2}", "batch_size=2", "micro_batch_size=2", "log.every=1", "log.tensorboard=false"]
    job, config = job_of(translated(values), *small, *(f"options.{key}" for key in SMALLER.get(name, ())))
    summary = samestep.Trainer(job, config, tmp_path / "run").fit()
    lines = harness.Run(tmp_path / "run").metrics("train")
    assert summary["status"] == "finished" and [line["step"] for line in lines] == [first + 1, first + 2]
    assert all(line.get("grad_norm", line.get("generator/grad_norm")) > 0 for line in lines)
    assert ("critic/gan" in lines[0] and "generator/feature" in lines[0]) == bool(start)
    score = {"diffusion": "frechet", "tacotron": "speech"}.get(name, "psnr")
    assert (score in (summary["val"] or {})) == (name not in ("byol", "srflow", "glean", "segformer"))
