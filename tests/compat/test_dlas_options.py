"""DL-Art-School's option files. These are written for the tests, in the form that its recipes have."""

import copy
from pathlib import Path

import pytest
import torch

import harness
import samestep
from samestep.compat.dlas import translate
from samestep.compat.translation import RunFacts
from samestep.config.check import check_config
from samestep.config.draft import Draft
from samestep.fileio import yaml_text
from samestep.optim.schedules import make_schedule
from samestep.recipes.graph.recipe import build
from samestep.units import RunSize

ESRGAN = """
name: flowers
model: extensibletrainer
scale: 4
gpu_ids: [0]
fp16: false
start_step: -1
checkpointing_enabled: true
datasets:
  train: {mode: single_image_extensible, paths: large, n_workers: 0, batch_size: 4, target_size: 48, scale: 4}
  val: {name: set5, mode: fullimage, dataroot_GT: held_out, scale: 4}
networks:
  gen: {type: generator, which_model_G: RRDBNet, in_nc: 3, out_nc: 3, nf: 8, gc: 4, nb: 1, blocks_per_checkpoint: 3}
  disc: {type: discriminator, which_model_D: discriminator_vgg_128_gn, in_nc: 3, nf: 8, image_size: 32}
path: {strict_load: true}
steps:
  disc:
    training: disc
    after: 2
    optimizer_params: {lr: !!float 1e-4, weight_decay: 0, beta1: 0.9, beta2: 0.99}
    injectors:
      small: {type: image_patch, patch_size: 8, in: lq, out: d_lq}
      large: {type: image_patch, patch_size: 32, in: hq, out: d_hq}
      upscale: {type: generator, generator: gen, grad: false, in: d_lq, out: d_sr}
    losses:
      gan:
        {type: discriminator_gan, gan_type: gan, weight: 1, noise: .004, gradient_penalty: true, real: d_hq, fake: d_sr}
  gen:
    training: gen
    optimizer_params: {lr: !!float 2e-4, weight_decay: 0, beta1: 0.9, beta2: 0.99}
    injectors:
      small: {type: image_patch, patch_size: 8, in: lq, out: g_lq}
      large: {type: image_patch, patch_size: 32, in: hq, out: g_hq}
      upscale: {type: generator, generator: gen, in: g_lq, out: sr}
    losses:
      pix: {type: pix, criterion: l1, weight: .05, real: g_hq, fake: sr}
      feature: {type: feature, which_model_F: vgg, criterion: l1, weight: 1, after: 1, real: g_hq, fake: sr}
      gan: {type: generator_gan, gan_type: ragan, weight: .02, after: 2, discriminator: disc, real: g_hq, fake: sr}
      shift:
        {type: translational, weight: 2, after: 1, generator: gen, patch_size: 32, overlap: 16, real: sr, fake: [g_lq]}
train:
  {niter: 4, warmup_iter: -1, mega_batch_factor: 2, val_freq: 4, default_lr_scheme: MultiStepLR, gen_lr_steps: [3],
   lr_gamma: 0.5}
eval: {output_state: sr}
logger: {print_freq: 1, save_checkpoint_freq: 2, visuals: [sr, hq], visual_debug_rate: 3}
"""

PROCESS = {
    "generator": "gen",
    "beta_schedule": {"schedule_name": "cosine", "num_diffusion_timesteps": 40},
    "diffusion_args": {"model_mean_type": "epsilon", "model_var_type": "learned_range", "loss_type": "mse"},
    "model_input_keys": {"low_res": "lq", "corruption_factor": "corruption_entropy"},
}
TILES = {"mode": "imagefolder", "rgb_n1_to_1": True, "paths": "large", "target_size": 8, "scale": 2}
TILES |= {"fixed_corruptions": ["jpeg-broad", "gaussian_blur"], "random_corruptions": ["none"]}
UNET = {"model_channels": 32, "out_channels": 6, "num_res_blocks": 1, "attention_resolutions": [], "channel_mult": [1]}
DVAE = {"channels": 80, "hidden_dim": 4, "num_resnet_blocks": 1, "num_tokens": 8, "codebook_dim": 4}
DVAE |= {"positional_dims": 1, "num_layers": 2, "kernel_size": 3, "use_transposed_convs": False}
ONE_STEP = {"networks.disc": None, "steps.disc": None, "datasets.val": None, "eval": None, "logger.visuals": None}
DIFFUSION = ONE_STEP | {
    "datasets.train": {**TILES, "batch_size": 2},
    "networks.gen": {"type": "generator", "which_model_G": "unet_diffusion", "args": {**UNET, "num_corruptions": 2}},
    "steps.gen.injectors": {"noising": {"type": "gaussian_diffusion", "in": "hq", "out": "mse", **PROCESS}},
    "steps.gen.injectors.noising.out_key_vb_loss": "bound",
    "steps.gen.injectors.noising.out_key_x_start": "implied",
    "steps.gen.losses": {name: {"type": "direct", "key": name, "weight": 1} for name in ("mse", "bound")},
    "eval.evaluators.fid": {"type": "sr_diffusion_fid", "for": "gen", "batch_size": 3, "dataset": TILES},
    "eval.evaluators.fid.dataset.paths": "held_out",
    "eval.evaluators.fid.diffusion_params": {**PROCESS, "use_ema_model": True, "respaced_timestep_spacing": 2},
    "logger.visuals": ["implied"],
}
BYOL = ONE_STEP | {
    "datasets.train": {"mode": "byol_dataset", "batch_size": 4, "crop_size": 32, "normalize": True},
    "datasets.train.dataset": {"mode": "imagefolder", "paths": "large", "target_size": 64},
    "networks.gen": {"which_model_G": "byol", "image_size": 32, "subnet": {"which_model_G": "resnet18"}},
    "networks.gen.hidden_layer": "layer1",
    "steps.gen.injectors": {"both": {"type": "generator", "generator": "gen", "in": ["aug1", "aug2"], "out": "loss"}},
    "steps.gen.losses": {"loss": {"type": "direct", "key": "loss", "weight": 1}},
    "train.ema_enabled": False,
}
SPEECH = ONE_STEP | {
    "datasets.train": {"mode": "unsupervised_audio", "path": ["clips"], "pad_to_samples": 4096, "batch_size": 2},
    "networks.gen": {"which_model": "lucidrains_dvae", "kwargs": DVAE},
    "steps.gen.injectors": {
        "mel": {"type": "torch_mel_spectrogram", "in": "clip", "out": "mel"},
        "vae": {"type": "generator", "generator": "gen", "in": "mel", "out": ["error", "commitment", "rebuilt"]},
    },
    "steps.gen.losses": {name: {"type": "direct", "key": name, "weight": 1} for name in ("error", "commitment")},
    "train.sort_key": "clip_lengths",
    "train.auto_collate": True,
    "logger.visuals": ["mel", "rebuilt"],
    "logger.is_mel_spectrogram": True,
}
BASE = yaml_text.parse(ESRGAN, "")[0]


@pytest.fixture
def translated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def go(changes=None, *flags, processes=1, file="options.yml"):
        values = copy.deepcopy(BASE)
        for key, value in (changes or {}).items():
            *parents, last = key.split(".")
            holder = values
            for parent in parents:
                holder[parent] = holder.get(parent) or {}
                holder = holder[parent]
            holder[last] = copy.deepcopy(value)
        (tmp_path / file).write_text(yaml_text.dump(values))
        translation = translate(["-opt", file, *flags], processes)
        check_config(Draft(translation.config))
        return translation

    return go


@pytest.fixture
def photos(tmp_path):
    from PIL import Image

    for folder, count in (("large", 4), ("held_out", 3)):
        (tmp_path / folder).mkdir()
        for number in range(count):
            pixels = torch.randint(256, (56, 52, 3), dtype=torch.uint8, generator=torch.manual_seed(number))
            Image.fromarray(pixels.numpy()).save(tmp_path / folder / f"{number}.png")


def at(config, key):
    for name in key.split("."):
        config = config.get(name) if config else None
    return config


def test_an_esrgan_file_trains_through_the_command(tmp_path, photos):
    (tmp_path / "esrgan.yml").write_text(ESRGAN)
    small = [f"--set=options.networks.features.{key}" for key in ("pretrained=false", "layers=[conv1_2]")]
    harness.Command(["compat", "dlas", "-opt", "esrgan.yml", "--launcher", "none", *small], tmp_path).expect(0)
    run = harness.Run(tmp_path / "experiments" / "flowers")
    lines = run.metrics("train")
    begin = {name: next(line["step"] for line in lines if name in line) for name in lines[-1]}
    assert [begin[name] for name in ("gen/pix", "gen/feature", "gen/shift", "gen/gan", "disc/gan")] == [1, 2, 2, 3, 3]
    assert [line["gen/lr"] for line in lines] == [2e-4, 2e-4, 2e-4, 1e-4] and lines[2]["disc/lr"] == 1e-4
    assert run.metrics("val")[-1].keys() >= {"psnr", "ssim"} and run.saved_steps() == [2, 4]
    assert len(list(run.out.glob("images/train_sr/*.png"))) == 2 and (run.out / "ema.safetensors").exists()


@pytest.mark.parametrize(
    ("changes", "logged"),
    [(DIFFUSION, "gen/mse/bound"), (BYOL, "loss_"), (SPEECH, "commitment")],
    ids=["diffusion", "byol", "speech"],
)
def test_the_other_workloads_train(translated, tmp_path, photos, changes, logged):
    if changes is SPEECH:
        soundfile = pytest.importorskip("soundfile")
        (tmp_path / "clips").mkdir()
        for number in range(2):
            soundfile.write(tmp_path / "clips" / f"{number}.wav", torch.rand(3000 + 500 * number).numpy(), 22050)
    config = translated(changes | {"train.niter": 1}).config
    options = config.pop("options")
    for evaluator in options.get("evaluators", {}).values():
        evaluator["features"] = "random"  # nothing is downloaded
    if changes is BYOL:  # smaller than an option file can say
        assert options["networks"]["gen_backbone"]["model"] == "resnet18"
        options["networks"]["gen_backbone"]["model"], options["networks"]["gen"]["hidden"] = "test_resnet", 8
    summary = samestep.Trainer(build(**options), config | {"recipe": None, "workers": 0}, tmp_path / "run").fit()
    assert logged in harness.Run(tmp_path / "run").metrics("train")[0]
    assert ("frechet" in summary["val"]) == (changes is DIFFUSION)


GEN, OURS = "steps.gen", "options.phases.gen"
HONOURED = [
    ({"fp16": True}, {"precision": "fp16"}),
    ({}, {"activation_checkpointing": ["gen.body.*"], "steps": 4, "checkpoint.every": 2, "log.every": 1}),
    ({"checkpointing_enabled": False}, {"activation_checkpointing": []}),
    ({"force_start_step": 0, "anomaly_detection": False, "keep_optimizer_states_on_cpu": False}, {"steps": 4}),
    ({"anomaly_detection": True}, {"detect_anomaly": True}),
    ({"cuda_benchmarking_enabled": True}, {"cudnn_benchmark": True}),
    ({"start_step": 9, "training_data_encountered": 7}, {"options.dlas.start": {"step": 10, "samples": 7}}),
    ({f"{GEN}.optimizer_params.weight_decay": None}, {"phases.gen.optimizer.weight_decay": 0}),
    (
        {f"{GEN}.optimizer_params.weight_decay": None, f"{GEN}.optimizer": "lamb"},
        {"phases.gen.optimizer.weight_decay": 0.01},
    ),
    ({"use_tb_logger": True}, {"log.tensorboard": True}),
    (
        {"wandb": True, "wandb_project_name": "p", "wandb_run_name": "r"},
        {"log.wandb": {"project": "p", "name": "r"}, "log.axis": "samples"},
    ),
    ({"wandb": True, "wandb_progress_use_raw_steps": True}, {"log.axis": "steps"}),
    ({"datasets.train.n_workers": 3, "train.manual_seed": 7}, {"workers": 3, "seed": 7, "eval.batch_size": 1}),
    ({"datasets.val.batch_size": 2}, {"eval.batch_size": 2}),
    ({"datasets.train.fixed_corruptions": ["jpeg-broad"]}, {"options.dataset.corruptions": ["jpeg-broad"]}),
    ({"datasets.train.batch_size": 6, "train.mega_batch_factor": 4}, {"batch_size": 6, "micro_batch_size": 2}),
    ({"networks.disc.after": 9}, {"options.networks.disc.after": 9, "options.networks.disc.norm": "group"}),
    ({"networks.disc.trainable": False}, {"options.networks.disc.frozen": True}),
    ({"steps.disc": None}, {"options.networks.disc.frozen": True, "optimizer.lr": 2e-4}),
    (
        {"networks.gen": {"which_model": "/nets.py:Mine", "kwargs": {"depth": 2}}, "checkpointing_enabled": False},
        {"options.networks.gen": {"type": "/nets.py:Mine", "depth": 2}},
    ),
    ({f"{GEN}.clip_grad_eps": 4}, {"phases.gen.optimizer.clip_norm": 4, "phases.disc.optimizer.clip_norm": None}),
    ({}, {"phases.gen.optimizer.betas": [0.9, 0.99], "phases.gen.optimizer.decay_norms_and_biases": False}),
    ({f"{GEN}.optimizer": "adamw_zero"}, {"sharding": "optimizer", "phases.gen.optimizer.name": "adamw"}),
    (
        {f"{GEN}.optimizer": "lars", f"{GEN}.optimizer_params": {"lr": 1, "momentum": 0.8, "lars_coefficient": 0.01}},
        {"options.dlas.optimizers.gen.momentum": 0.8, "options.dlas.optimizers.gen.trust": 0.01},
    ),
    ({f"{GEN}.optimizer_params.after": 1}, {f"{OURS}.losses.pix.after": 1, f"{OURS}.losses.gan.after": 2}),
    (
        {f"{GEN}.before": 8, f"{GEN}.every": 2, f"{GEN}.requires": ["hq"]},
        {f"{OURS}.before": 8, f"{OURS}.every": 2, f"{OURS}.requires": ["hq"], "options.phases.disc.after": 2},
    ),
    (
        {f"{GEN}.injectors.upscale.{key}": value for key, value in (("train", True), ("no_grad", True))},
        {f"{OURS}.injectors.upscale.{key}": value for key, value in (("only", "train"), ("grad", False))},
    ),
    ({f"{GEN}.optimizer_params.every": 2, f"{GEN}.losses.pix.every": 3}, {f"{OURS}.losses.pix.every": 6}),
    ({f"{GEN}.injectors.upscale.every": 2}, {f"{OURS}.injectors.upscale.every": 2}),
    ({f"{GEN}.injectors.upscale.eval": True}, {f"{OURS}.injectors.upscale.only": "eval"}),
    ({f"{GEN}.injectors.upscale.no_accum": True, "train.mega_batch_factor": 1}, {"micro_batch_size": 4}),
    (
        {f"{GEN}.injectors.upscale.type": "for_each", f"{GEN}.injectors.upscale.subtype": "generator"},
        {f"{OURS}.injectors.upscale.injector": {"type": "call", "network": "gen"}},
    ),
    (
        {f"{GEN}.losses.pix": {"type": "direct", "key": "sr", "weight": 2, "inverted": True}}
        | {f"{GEN}.losses.pix.annealing_termination_step": 9},
        {f"{OURS}.losses.pix": {"type": "direct", "in": "sr", "weight": -2, "ramp": 9}},
    ),
    ({f"{GEN}.losses.gan.min_loss": 0.4}, {f"{OURS}.losses.gan.floor": 0.4, f"{OURS}.losses.gan.relativistic": True}),
    (
        {"train.batch_size_optimizer": {"type": "gradient_direction", "max_full_batches": 5}},
        {"phases.gen.optimizer.adaptive_accumulation": {"max_batches": 5}},
    ),
    ({"train.ema_enabled": False, "train.ema_rate": 0.9}, {"ema": None}),
    ({"train.ema_rate": 0.9, "train.ema_on_cpu": True}, {"ema": {"decay": 0.9, "device": "cpu", "every": 10}}),
    ({}, {"eval.every": "16 samples", "options.val_losses": False}),
    ({"train.val_freq_megasamples": 0.5, "eval.pure": True}, {"eval.every": "500000 samples", "options.val_losses": 1}),
    (
        {"eval.injectors.whole": {"type": "generator", "generator": "gen", "in": "lq", "out": "sr"}},
        {"options.phases.evaluation.injectors.whole.only": "eval", f"{OURS}.injectors.upscale.only": "train"},
    ),
    ({"logger.reverse_n1_to_1": True}, {"options.pictures.sr.range": [-1, 1], "options.pictures_every": 3}),
    (
        {"logger.reverse_imagenet_norm": True, "logger.recurrent_visual_indices": [0, 2]},
        {"options.pictures.hq": {"type": "image", "range": "imagenet", "frames": [0, 2]}},
    ),
    (
        {"path": {"pretrain_model_disc": "/d.pth", "pretrain_base_path_disc": "net", "strict_load": False}},
        {"options.networks.disc.weights": {"path": "/d.pth", "prefix": "net", "strict": False}},
    ),
    ({"path.alt_path": "/drive/run"}, {"checkpoint.mirror": "/drive/run"}),
]


@pytest.mark.parametrize(("changes", "expected"), HONOURED, ids=[next(iter(row[0] or row[1])) for row in HONOURED])
def test_a_key_is_honoured(translated, changes, expected):
    translation = translated(changes)
    assert {key: at(translation.config, key) for key in expected} == expected
    assert not translation.warnings


def test_each_key_that_changes_nothing_gets_one_warning(translated):
    idle = [
        *("ddp_find_unused_parameters", "ddp_static_graph"),
        *("datasets.train.pin_memory", "networks.gen.wandb_debug", "path.optimizer_reset", "train.eta_min"),
        *(f"{GEN}.check_grads_for_nan", f"{GEN}.step_outputs", f"{GEN}.loss_log_buffer", f"{GEN}.lr"),
    ]
    changes = {**dict.fromkeys(idle, 1), "gpu_ids": [1], "logger.visuals": ["sr", "hq", "absent"]}
    translation = translated(changes, "--launcher", "pytorch", "--local_rank", "0")
    assert sorted(text.split()[0] for text in translation.warnings) == sorted([*changes, "--launcher", "--local_rank"])
    assert translation.config == translated().config


def test_a_key_that_these_parts_cannot_use_gets_a_warning(translated):
    warnings = translated(BYOL | {"eval.output_state": "loss"}).warnings
    assert [text.split()[0] for text in warnings] == ["eval.output_state", "checkpointing_enabled"]


@pytest.mark.parametrize("switch", ["use_ema", "use_ema_model"])
def test_a_diffusion_keeps_the_scripts_time_and_either_spelling_samples_from_the_average(translated, switch):
    translation = translated(DIFFUSION | {"eval.evaluators.fid.diffusion_params": {**PROCESS, switch: True}})
    options = translation.config["options"]
    assert options["networks"]["process"]["rescale_time"] is False
    assert options["phases"]["evaluation"]["injectors"]["fid"]["ema"]
    assert any("use_ema_model" in text for text in translation.warnings) == (switch == "use_ema_model")


def test_a_step_called_evaluation_is_kept(translated):
    whole = {"type": "generator", "generator": "gen", "in": "lq", "out": "sr"}
    changes = {"steps.gen": None, "steps.evaluation": BASE["steps"]["gen"], "eval.injectors.whole": whole}
    phases = translated(changes).config["options"]["phases"]
    assert phases["evaluation"]["trains"] == ["gen"] and list(phases["evaluation_"]["injectors"]) == ["whole"]


def test_what_the_script_got_wrong_is_done_as_meant_with_a_warning(translated):
    changes = {"steps.disc.optimizer_params": None, "steps.disc.lr": 3e-4, "steps.disc.beta2": 0.9}
    translation = translated(changes | {"train.mod_batch_factor": 4, "train.mod_batch_factor_every": 2})
    optimizer = translation.config["phases"]["disc"]["optimizer"]
    assert (optimizer["lr"], optimizer["betas"], translation.config["micro_batch_size"]) == (3e-4, [0.9, 0.9], 1)
    assert [text.split()[0] for text in translation.warnings] == ["train.mod_batch_factor", "steps.disc.lr"]


def test_the_batch_stays_global(translated):
    config = translated({"datasets.train.batch_size": 16, "gpu_ids": [0, 1]}, processes=2).config
    assert (config["batch_size"], config["micro_batch_size"]) == (16, 4)


def test_every_part_without_a_counterpart_is_named_at_once(translated):
    changes = {
        "start_step": -5,
        "datasets.train.mode": "paired_voice_audio",
        "datasets.val.fixed_corruptions": ["saturation"],
        "networks.gen.which_model_G": "unified_voice2",
        "networks.disc.in_nc": 1,
        "path.pretrain_model_gne": "typo.pth",
        f"{GEN}.optimizer": "adafactor",
        f"{GEN}.injectors.small.type": "random_shift",
        f"{GEN}.injectors.large.no_accum": True,
        f"{GEN}.losses.shift.type": "nv_tacotron2_loss",
        f"{GEN}.losses.pix.wieght": 1,
        "train.niter": "many",
        "train.default_lr_scheme": "OneCycle",
    }
    with pytest.raises(samestep.InputError) as caught:
        translated(changes)
    problems = [line.split(": ", 2) for line in str(caught.value).splitlines()[1:]]
    assert sorted(key for _, key, _ in problems) == sorted(changes)
    file = yaml_text.read_text(Path("options.yml")).splitlines()
    for place, key, _ in problems:
        assert file[int(place.rpartition(" ")[2]) - 1].strip().startswith(key.rpartition(".")[2] + ":")
    assert "the network 'unified_voice2' has no counterpart" in str(caught.value)
    assert "Did you mean 'pretrain_model_gen'?" in str(caught.value)


COSINE = {"default_lr_scheme": "CosineAnnealingLR_Restart", "gen_lr_steps": None, "lr_gamma": None}


@pytest.mark.parametrize(
    ("train", "shares"),
    [
        ({"gen_lr_steps": [2, 3, 6], "restarts": [4], "restart_weights": [0.8]}, [1, 1, 0.5, 0.25, 0.8, 0.8, 0.4]),
        ({"force_lr": True}, [1] * 7),
        ({"warmup_iter": 2}, [0.5, 1, 1, 0.5, 0.5, 0.5, 0.5]),
        ({"warmup_steps": 4, "gen_lr_steps": []}, [0.25, 0.5, 0.75, 1, 1, 1, 1]),
        ({**COSINE, "T_period": [2, 2], "restarts": [2], "restart_weights": [0.5]}, [1, 0.5, 0.5, 0.25]),
        ({**COSINE, "T_period": [2], "eta_min": 1e-4, "warmup": 3}, [1, 1, 1, 1, 0.75]),
    ],
)
def test_a_run_of_the_first_release_keeps_its_rates(translated, train, shares):
    translation = translated({f"train.{key}": value for key, value in train.items()})
    config = check_config(Draft(translation.for_run(RunFacts(stored={"options": {}})).config))
    rate = make_schedule(config.phases["gen"].schedule, 2e-4, RunSize(4, 100, 100))
    assert [rate(step) / 2e-4 for step in range(len(shares))] == pytest.approx(shares)


def test_codes_come_from_the_network_of_another_option_file(translated):
    translated(SPEECH | {"path.pretrain_model_gen": "/vae.pth"}, file="vae.yml")
    codes = {"type": "discrete_token", "dvae_config": "vae.yml", "dvae_name": "gen", "in": "mel", "out": "codes"}
    options = translated(SPEECH | {"steps.gen.injectors.codes": codes}).config["options"]
    network = options["networks"][options["phases"]["gen"]["injectors"]["codes"]["network"]]
    assert (network["codes"], network["frozen"], network["weights"]["path"]) == (8, True, "/vae.pth")
