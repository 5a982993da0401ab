"""DL-Art-School's training script: its checkpoints, optimisers, counters and hooks, against plain loops."""

import copy
import json
import runpy
import shutil

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import harness
import samestep
from samestep.compat.dlas import translate
from samestep.fileio import yaml_text
from upstream_cases import Case, job_of

PARTS = harness.TASKS / "dlas_parts.py"
OWN = runpy.run_path(str(PARTS))
DATA = torch.utils.data.default_collate(list(OWN["Tokens"](None)))


@pytest.fixture
def old_run(tmp_path):
    case = Case("dlas-rrdb-resume")
    shutil.copytree(case.folder, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return case


def command(folder, *words):
    return harness.Command(["compat", "dlas", "-opt", "options.yml", "--set=log.axis=samples", *words], folder)


def change(folder, old, new):
    file = folder / "options.yml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_two_iterations_after_its_checkpoint_are_the_scripts(old_run, tmp_path):
    first = command(tmp_path, "--stop-at", 5).expect(75, "Going on from step 4.", "That of DL-Art-School is taken")
    for name in ("models", "training_state"):
        shutil.rmtree(tmp_path / name)
    second = command(tmp_path, "--nproc", 2, "--set", "micro_batch_size=2").expect(0, "Resuming from step 5.")
    assert "Warning" not in first.output and "choose another --out" not in second.output
    run = harness.Run(tmp_path / "experiments" / "resume")
    for which, prefix in (("last", "weights."), ("ema", "ema.")):
        harness.Command(["export", run.out, "--weights", which, "--out", f"{which}.pth"], tmp_path).expect(0)
        wanted = {key.removeprefix(prefix): value for key, value in old_run.vectors.items() if key.startswith(prefix)}
        torch.testing.assert_close(dict(torch.load(tmp_path / f"{which}.pth")), wanted, atol=1e-5, rtol=0)
    lines = run.metrics("train")
    assert [line["pix"] for line in lines] == pytest.approx(old_run.vectors["losses"].tolist(), rel=1e-5)
    assert [line["lr"] for line in lines] == pytest.approx(old_run.vectors["rates"].tolist(), rel=1e-12)
    assert [line["samples_seen"] for line in lines] == [10, 12]
    change(tmp_path, "3.state", "9.state")
    command(tmp_path).expect(0, "holds a run, which goes on from its own checkpoint")


def test_its_weights_alone_are_scored_and_used_without_training(old_run, tmp_path):
    change(tmp_path, "resume_state: training_state/3.state", "pretrain_model_generator: models/3_generator.pth")
    change(tmp_path, "datasets:", "datasets:\n  val: {mode: imagefolder, paths: images, target_size: 32}")
    output = command(tmp_path, "--eval-only").expect(0).output
    assert not (tmp_path / "experiments").exists()
    # The batch is all the images, so this is the loss of the script's next iteration.
    scores = json.loads(output[output.index("{") : output.rindex("}") + 1])
    assert scores["pix"] == pytest.approx(float(old_run.vectors["losses"][0]), rel=1e-5)
    command(tmp_path, "--stop-at", 0, "--out", "run").expect(75)
    harness.Command(["predict", "run", "images/a.png", "--out", "large"], tmp_path).expect(0)
    assert len(list(tmp_path.glob("large/*.png"))) == 1
    harness.Command(["export", "run", "layout=esrgan", "--out", "x.pth"], tmp_path).expect_error(2, "another long skip")


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("nb: 2", "nb: 3", "not in the file: body.2"),
        ("    training: generator", "    training: generator\n    optimizer: sgd", "has groups of [36, 36] parameters"),
        ("3.state", "4.state", "Cannot read the checkpoint"),
        ("training_state/3.state", "models/3_generator.pth", "is no training state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(old_run, tmp_path, monkeypatch, old, new, text):
    monkeypatch.chdir(tmp_path)
    change(tmp_path, old, new)
    with pytest.raises(samestep.InputError) as caught:
        samestep.Trainer(*job_of(translate(["-opt", "options.yml"], 1)), "run").fit()
    assert text in str(caught.value) and {file.name for file in tmp_path.glob("run/*")} <= {".lock"}


def options(network="Tagger", optimizer="adamw", params=None, train=None, **more):
    step = {"training": "net", "optimizer": optimizer, "optimizer_params": {"lr": 0.1, **(params or {})}}
    step["injectors"] = {"tag": {"type": "generator", "generator": "net", "in": "ids", "out": "found"}}
    step["losses"] = {"error": {"type": "pix", "criterion": "l2", "weight": 1, "real": "wanted", "fake": "found"}}
    return {
        "name": "own",
        "datasets": {"train": {"mode": f"{PARTS}:Tokens", "paths": ".", "batch_size": 6, "n_workers": 0}},
        "networks": {"net": {"which_model": f"{PARTS}:{network}"}},
        "steps": {"net": step | more.pop("step", {})},
        "train": {"niter": 5, "mega_batch_factor": 3, "ema_rate": 0.5, **(train or {})},
        "logger": {"print_freq": 1},
    } | more


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def go(values, *overrides):
        (tmp_path / "options.yml").write_text(yaml_text.dump(values))
        samestep.Trainer(*job_of(translate(["-opt", "options.yml"], 1), "log.axis=samples", *overrides), "run").fit()
        return harness.Run(tmp_path / "run")

    return go


def tagger(kind="Tagger"):
    network = OWN[kind]()
    network.body[7].bias.requires_grad = False
    return network


def backward(network):
    network.zero_grad()
    F.mse_loss(network(DATA["ids"]), DATA["wanted"]).backward()


def assert_holds(run, network, name="model"):
    wanted = {f"net.{key}": value for key, value in network.state_dict().items() if not key.startswith("average.")}
    torch.testing.assert_close(run.weights(name), wanted, atol=2e-5, rtol=0)


def script_optimizers(kind, network):
    """With the groups and the order that the script gives them."""
    named = dict(network.named_parameters())
    spared = sorted(name for name in named if name.endswith(".bias") or name.startswith(("norm", "words")))
    decayed, spared = ([named[name] for name in names] for names in (sorted(named.keys() - set(spared)), spared))
    if kind == "sgd":
        groups = [[p for name, p in named.items() if name.startswith("head") == is_head] for is_head in (False, True)]
        return [torch.optim.SGD([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], 0.1, 0.8, 0, 0.3)]
    if kind == "adamw_zero":
        return [torch.optim.AdamW(spared, 0.1, weight_decay=0), torch.optim.AdamW(decayed, 0.1, weight_decay=0.3)]
    groups = [{"params": decayed, "weight_decay": 0.3}, {"params": spared, "weight_decay": 0}]
    if kind == "mu_adamw":
        groups.insert(0, {"params": decayed[:3], "lr": 0.1 / 4, "weight_decay": 0.3 * 4})
        groups[1]["params"] = decayed[3:]
    return [torch.optim.AdamW(groups, 0.1)]


def plain_steps(network, optimizers, count):
    for _ in range(count):
        backward(network)
        for optimizer in optimizers:
            optimizer.step()


def save_as_the_script(folder, name, network, optimizers, iteration):
    for part in ("models", "training_state"):
        (folder / part).mkdir()
    torch.save(network.state_dict(), folder / "models" / f"{iteration}_{name}.pth")
    state = {"epoch": 0, "iter": iteration, "total_data_processed": 100, "schedulers": []}
    file = folder / "training_state" / f"{iteration}.state"
    torch.save(state | {"optimizers": [optimizer.state_dict() for optimizer in optimizers]}, file)
    return {"resume_state": str(file)}


PARAMS = {"sgd": {"momentum": 0.8, "param_groups": {"head": {"lr": 0.02}}}}


@pytest.mark.parametrize("kind", ["adamw", "mu_adamw", "sgd"])
@pytest.mark.parametrize("begin", ["fresh", "resumed", "reset"])
def test_an_optimiser_equals_a_plain_loop(kind, begin, trained, tmp_path):
    optimizers = script_optimizers(kind, network := tagger())
    plain_steps(network, optimizers, 2)
    paths = save_as_the_script(tmp_path, "net", network, optimizers, 1) | {"optimizer_reset": begin == "reset"}
    plain_steps(network, script_optimizers(kind, network) if begin == "reset" else optimizers, 3)
    values = options("Tagger", kind, {"weight_decay": 0.3, **PARAMS.get(kind, {})}, keep_optimizer_states_on_cpu=True)
    run = trained(values | ({} if begin == "fresh" else {"path": paths}))
    assert_holds(run, network)
    assert run.metrics("train")[-1]["samples_seen"] == (30 if begin == "fresh" else 118)


@pytest.mark.parametrize("kind", ["adamw_zero", "lamb"])
def test_the_two_optimisers_of_one_step_become_one(kind, trained, tmp_path):
    optimizers = script_optimizers("adamw_zero", network := tagger())
    plain_steps(network, optimizers, 2)
    run = trained(
        options("Tagger", kind, train={"niter": 2}, path=save_as_the_script(tmp_path, "net", network, optimizers, 1))
    )
    stored = samestep.load_weights(run.checkpoints()[-1] / "optimizers.safetensors")["net"]["parameters"]
    states = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
    wanted = {f"net.{name}": states[p]["exp_avg_sq"] for name, p in network.named_parameters() if p in states}
    torch.testing.assert_close({name: entry["exp_avg_sq"] for name, entry in stored.items()}, wanted, atol=0, rtol=0)


def test_force_start_step_wins_over_a_state_and_keeps_its_optimiser(trained, tmp_path):
    optimizers = script_optimizers("adamw", network := tagger())
    plain_steps(network, optimizers, 2)
    paths = save_as_the_script(tmp_path, "net", network, optimizers, 1)
    for group in optimizers[0].param_groups:
        group["lr"] = 0.05
    plain_steps(network, optimizers, 2)
    train = {"niter": 42, "gen_lr_steps": [10], "lr_gamma": 0.5}
    run = trained(options(params={"weight_decay": 0.3}, train=train, path=paths, force_start_step=39, start_step=7))
    assert_holds(run, network)
    assert [(line["step"], line["samples_seen"]) for line in run.metrics("train")] == [(41, 240), (42, 246)]


COSINE = {"default_lr_scheme": "CosineAnnealingLR_Restart", "T_period": [2, 2], "eta_min": 0.01}
PROGRESSIVE = {"default_lr_scheme": "ProgressiveMultiStepLR", "gen_lr_steps": [1], "lr_gamma": 0.5}


@pytest.mark.parametrize(
    ("train", "rates"),
    [
        (PROGRESSIVE | {"progressive_starts": [0, 1]}, [(0.1, 0.02), (0.05, 0.02), (0.05, 0.01)]),
        (COSINE, [(0.1, 0.02), (0.055, 0.015), (0.01, 0.01)]),
        ({"force_lr": 0.03}, [(0.03, 0.03)] * 3),
    ],
)
def test_each_group_has_its_own_rates(train, rates, trained):
    (optimizer,) = script_optimizers("sgd", network := tagger())
    for pair in rates:
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = pair
        plain_steps(network, [optimizer], 1)
    assert_holds(
        trained(options("Tagger", "sgd", {"weight_decay": 0.3, **PARAMS["sgd"]}, train | {"niter": 3})), network
    )


def hooked_options(folder):
    torch.save(tagger().state_dict(), folder / "start.pth")
    logger = {"print_freq": 1, "visuals": ["absent"], "visual_debug_rate": 2}
    return options("Hooked", step={"clip_grad_eps": 0.5}, path={"pretrain_model_net": "start.pth"}, logger=logger)


def test_hooks_are_called_where_the_script_calls_them(trained, tmp_path):
    network = tagger("Hooked")
    network.network_loaded()
    average, norms = copy.deepcopy(network), []
    optimizer = torch.optim.AdamW(parameters := list(network.parameters()), 0.1, weight_decay=0)
    network.provide_ema(average)
    for step in range(5):
        network.update_for_step(step, "")
        network.gain.requires_grad = step >= 2
        backward(network)
        network.before_step(step)
        norms.append(float(network.words.weight.grad.norm()))
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        network.after_step(step)
        for averaged, live in zip(average.parameters(), parameters, strict=True):
            averaged.data.lerp_(live.data, 0.5)
    run = trained(hooked_options(tmp_path))
    assert_holds(run, network)
    assert_holds(run, average, "ema")
    lines = run.metrics("train")
    assert [line["net_words"] for line in lines] == pytest.approx(norms, rel=1e-3)
    assert [(line["net/iteration"], line["temperature"]) for line in lines] == [(n, 1 + n / 4) for n in range(5)]
    assert sorted(file.stem for file in tmp_path.glob("experiments/own/visual_dbg/net/*")) == ["0", "2", "4"]


def test_hooks_keep_the_bits_across_a_resume_on_other_processes(tmp_path):
    (tmp_path / "options.yml").write_text(yaml_text.dump(hooked_options(tmp_path)))
    same = ["--set", "bitwise=true", "--set", "micro_batch_size=2"]
    command(tmp_path, *same, "--out", "whole").expect(0)
    command(tmp_path, *same, "--out", "cut", "--nproc", 3, "--stop-at", 3).expect(75)
    command(tmp_path, *same, "--out", "cut", "--nproc", 2, "--set", "sharding=optimizer").expect(0)
    whole, cut = (harness.Run(tmp_path / name) for name in ("whole", "cut"))
    assert cut.metrics() == whole.metrics()
    for name in ("model", "ema"):
        torch.testing.assert_close(cut.weights(name), whole.weights(name), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("network", "optimizer", "hook"),
    [("LooksAtEachPass", "adamw", "after_backward"), ("Hooked", "lamb", "before_step")],
)
def test_a_hook_that_cannot_keep_the_promises_is_refused_by_name(trained, network, optimizer, hook):
    with pytest.raises(samestep.InputError, match=f"its hook {hook} cannot be called"):
        trained(options(network, optimizer))


def test_folders_are_repeated_by_their_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, level in (("dark", 0.0), ("light", 1.0)):
        (tmp_path / name).mkdir()
        torchvision.utils.save_image(torch.full((3, 8, 8), level), tmp_path / name / "1.png")
    data = {"mode": "imagefolder", "paths": ["dark", "light"], "weights": [1, 3], "target_size": 4, "batch_size": 2}
    values = options(datasets={"train": data})
    values["steps"]["net"]["injectors"]["tag"]["in"] = values["steps"]["net"]["losses"]["error"]["real"] = "hq"
    (tmp_path / "options.yml").write_text(yaml_text.dump(values))
    job, _ = job_of(translate(["-opt", "options.yml"], 1))
    assert [round(float(job.train[index]["hq"].mean())) for index in range(len(job.train))] == [0, 1, 1, 1]


class ScriptByol(nn.Module):
    """Under the script's names, round torchvision's ResNet."""

    def __init__(self):
        super().__init__()
        self.online_encoder = nn.ModuleDict({"net": torchvision.models.resnet18(), "projector": self.head(512)})
        self.online_predictor = self.head(256)
        self.target_encoder = copy.deepcopy(self.online_encoder).requires_grad_(False)

    @staticmethod
    def head(inputs):
        return nn.ModuleDict(
            {"net": nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 256))}
        )

    def forward(self, images):
        images = torchvision.transforms.functional.normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        features = nn.Sequential(*list(self.online_encoder.net.children())[:-1])(images).flatten(1)
        return self.online_predictor.net(self.online_encoder.projector.net(features))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lars", "adamw"])
def test_byol_goes_on_from_its_checkpoint_and_goes_back(kind, trained, tmp_path):
    torch.manual_seed(0)
    theirs, images = ScriptByol(), torch.rand(4, 3, 32, 32)
    named = dict(theirs.named_parameters())
    if kind == "lars":
        optimizer = torch.optim.SGD([p for p in named.values() if p.requires_grad], 0.1, 0.9)
    else:
        halves = [
            [named[name] for name in sorted(named) if (named[name].dim() == 1) == is_spared] for is_spared in (0, 1)
        ]
        optimizer = torch.optim.AdamW([{"params": half} for half in halves], 0.1)
    theirs(images).square().mean().backward()
    optimizer.step()
    torchvision.utils.save_image(images[0], tmp_path / "1.png")
    values = options("", kind, train={"niter": 1}, path=save_as_the_script(tmp_path, "net", theirs, [optimizer], 0))
    values["networks"]["net"] = {"which_model": "byol", "subnet": {"which_model": "resnet18"}}
    inner = {"mode": "imagefolder", "paths": ".", "weights": [6]}
    values["datasets"]["train"] = {"mode": "byol_dataset", "batch_size": 6, "normalize": True, "dataset": inner}
    values["steps"]["net"]["injectors"]["tag"]["in"] = ["aug1", "aug2"]
    values["steps"]["net"]["losses"] = {"byol": {"type": "direct", "key": "found", "weight": 1}}
    values["train"]["ema_enabled"] = False
    (tmp_path / "options.yml").write_text(yaml_text.dump(values))
    job, config = job_of(
        translate(["-opt", "options.yml"], 1), "options.networks.net.hidden=8", "options.dataset.size=32"
    )
    samestep.Trainer(job, config, "run").fit()
    ours, wanted = job.task.net.eval(), theirs.eval()(images)
    torch.testing.assert_close(
        ours(images, images)[0][:, 0], wanted, rtol=1e-4, atol=1e-5 * float(wanted.detach().abs().max())
    )
    stored = samestep.load_weights(harness.Run(tmp_path / "run").checkpoints()[-1] / "optimizers.safetensors")
    key = "momentum_buffer" if kind == "lars" else "exp_avg"
    for own, name in (
        ("net_backbone.net.layer1.1.conv2.weight", "online_encoder.net.layer1.1.conv2.weight"),
        ("net.predictor.3.weight", "online_predictor.net.3.weight"),
    ):
        assert stored["net"]["parameters"][own][key].equal(optimizer.state[named[name]][key])
    moved = named["target_encoder.net.conv1.weight"].lerp(named["online_encoder.net.conv1.weight"], 0.01)
    torch.testing.assert_close(ours.target[0].net.conv1.weight, moved)
    (back := ScriptByol()).load_state_dict(ours.export_weights(ours.state_dict(), "dlas"))
    torch.testing.assert_close(back.eval()(images), ours(images, images)[0][:, 0], rtol=1e-4, atol=1e-3)
