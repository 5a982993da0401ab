"""DL-Art-School's numbers, from the parts as `compat dlas` sets them up."""

import shutil

import pytest
import torch
from PIL import Image
from torch import nn

import samestep
from samestep.compat import dlas_data, dlas_networks, dlas_optimizers
from samestep.compat.dlas_file import Report, Section
from samestep.recipes.graph.data import read_datasets
from samestep.recipes.graph.diffusion import layers
from samestep.recipes.graph.diffusion.process import Process, Sampling
from samestep.recipes.graph.dlas.optimizers import make_optimizer
from samestep.recipes.graph.dlas.schedules import rate_at
from samestep.recipes.graph.dlas.settings import OptimizerEntry, ScheduleEntry
from samestep.recipes.graph.networks import Networks, load_pretrained
from samestep.recipes.graph.spec import read_networks
from upstream_cases import Case, difference


def section(values):
    return Section(values, (), ("", {}), Report(print))


def network_of(case, **more):
    about = case.about
    given = section(
        {key: about[key] for key in ("which_model", "args", "kwargs") if key in about} | about.get("arguments", {})
    )
    paths = section({"pretrain_model_net": str(case.folder / about["checkpoint"])})
    specs = read_networks({"net": dlas_networks.read_network("net", given, paths, 1)["net"] | more})
    given.finish()
    given.report.raise_problems()
    load_pretrained("net", network := Networks(specs)("net"), specs["net"].entry.weights)
    return network.eval().requires_grad_(False)


def assert_exports_its_file(network, case):
    stored = samestep.load_weights(case.folder / case.about["checkpoint"])
    torch.testing.assert_close(dict(network.export_weights(network.state_dict(), None)), stored, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["dlas-rrdb-x4", "dlas-rrdb-x2"])
def test_rrdb(name, monkeypatch):
    monkeypatch.setattr("samestep.recipes.graph.networks.logger.info", lambda text, *values: said.append(text % values))
    said, case = [], Case(name)
    network, image = network_of(case), case.vectors["input"]
    case.check(features=network.features(image), output=network(image))
    assert_exports_its_file(network, case)
    assert "That of DL-Art-School is taken" in said[-1]
    if name.endswith("x4"):
        assert case.error("output", network_of(case, form="esrgan")(image)) > 1e-2
        assert "That of ESRGAN and BasicSR is taken" in said[-1]


def test_unet():
    case = Case("dlas-unet-32")
    network = network_of(case)
    case.check(output=network(*(case.vectors[name] for name in ("x", "timesteps", "low_res", "corruption_factor"))))
    assert_exports_its_file(network, case)
    for channels, groups in case.about["groups_for_channels"].items():
        if groups is None:
            with pytest.raises(samestep.InputError):
                layers.dlas_groups(int(channels))
        else:
            assert layers.dlas_groups(int(channels)) == groups


@pytest.mark.parametrize("name", ["dlas-dvae-blocks", "dlas-dvae-no-blocks"])
def test_discrete_vae(name, monkeypatch):
    case, sums = Case(name), {}
    network, mel = network_of(case), case.vectors["input"]
    assert_exports_its_file(network, case)
    monkeypatch.setattr(type(network.codebook), "is_learning", True)
    network.codebook.add_sums = sums.update
    output, codes, commitment = network(mel)
    assert codes.equal(case.vectors["codes"])
    case.check(output=output, commitment_loss=commitment, reconstruction_loss=(output - mel).square())
    case.check(encoded=network._encode(mel, None)[0].mT)
    network.codebook.after_update(sums, {})
    case.check(**{f"after_training_pass.codebook.{key}": value for key, value in network.codebook.state_dict().items()})


def test_music_quantizer_differs_only_in_its_round_mask():
    case = Case("dlas-music-quantizer")
    network, vectors = network_of(case), case.vectors
    assert_exports_its_file(network, case)
    frames = (vectors["input"].mT.flatten(0, 1) + 1) / 2
    memories = [[] for _ in network.transformer]

    def transform(token):
        for layer, memory in zip(network.transformer, memories, strict=True):
            token = layer(token, memory)
        return token

    case.check(
        encoded=network.encoder(frames), transformed=torch.stack([*map(transform, vectors["tokens"].unbind(1))], 1)
    )
    ours = network._choose(vectors["input"], torch.arange(12))
    assert ours.code[0].equal(vectors["first_codes"]) and ours.code[1].equal(vectors["second_codes"])
    assert difference(ours.total[0], vectors["reconstructions"][0]) < 1e-5
    assert difference(ours.total[1], vectors["reconstructions"][1]) > 0.1
    # Our layers, with the script's inverted mask, give its whole call.
    memories, token, total, codes, totals = [[] for _ in memories], network.encoder(frames), 0, [], []
    for number in range(5):
        taken = [code % network.codebook.size for code in codes]  # its -1 rules out the last code
        code = network._pick(network.to_code(transform(token)), taken)
        share = network.codebook.look_up(code).sigmoid()
        kept = torch.ones(len(frames), dtype=torch.bool)
        if number:
            is_nearer = (share - frames).square().mean(1) < (total + share - frames).square().mean(1)
            kept = is_nearer & (vectors["mask_draws"][number - 1] > 0.5)
            code = code.masked_fill(kept, -1)
        codes.append(code)
        totals.append((total + share) * kept[:, None])
        total, token = total + share * kept[:, None], network.to_token(share * kept[:, None])
    case.check(reconstructions=torch.stack(totals))
    assert torch.cat(codes).equal(vectors["codes"].flatten())


@pytest.mark.parametrize("decay", ["decay", "no_decay"])
def test_lars_is_larc_as_it_was_intended(decay):
    case = Case("dlas-larc")
    given = case.about["optimizer_params"] | ({"weight_decay": 0} if decay == "no_decay" else {})
    settings = dlas_optimizers.read_optimizer(section({"optimizer": "lars", "optimizer_params": given}), section({}))
    network = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    parameters = dict(zip(("weight", "bias", "norm_weight", "norm_bias"), network.parameters(), strict=True))
    optimizer = make_optimizer(OptimizerEntry(**dlas_optimizers.as_function(settings)[0]), network)
    path = {name: [] for name in parameters}
    for name, parameter in parameters.items():
        parameter.data = case.vectors[f"start.{name}"].clone()
    for step in range(5):
        for name, parameter in parameters.items():
            parameter.grad = case.vectors[f"gradients.{name}"][step]
        optimizer.step()
        for name, parameter in parameters.items():
            path[name].append(parameter.detach().clone())
    path = {name: torch.stack(values) for name, values in path.items()}
    case.check(**{f"intended.{decay}.{name}": values for name, values in path.items()})
    agree = {
        variant: [name for name, values in path.items() if case.error(f"{variant}.{decay}.{name}", values) < 1e-5]
        for variant in ("as_tagged", "as_run")
    }
    assert agree == {"as_tagged": ["weight"], "as_run": []}


# The iterations at which we depart. The script's milestones come one early; its warm-up never takes its last step,
# which lowers all rates until a restart; and without restarts its first iteration escapes `warmup_steps`.
DEPARTURES = {
    "multistep": [9, 19, 39],
    "multistep_restarts": [9, 19, 39],
    "multistep_warmup_steps": [0, *range(4, 60)],
    "multistep_warmup_steps_restarts": [*range(4, 30), 39],
    "multistep_warmup_iter_restarts": [*range(5, 30), 39],
    "cosine_warmup_iter": list(range(5, 19)),
}


def test_schedules_differ_only_by_the_scripts_faults():
    case, curves = Case("dlas-schedules"), {}
    for name, train in case.about["train"].items():
        entry = ScheduleEntry(**dlas_optimizers.read_schedule_function(section(train), case.about["lr"]))
        curves[name] = torch.tensor([rate_at(entry, step) for step in range(60)], dtype=torch.float64)
        differs = (curves[name] - case.vectors[name]).abs() > 1e-12 * case.vectors[name].max()
        assert differs.nonzero().flatten().tolist() == DEPARTURES.get(name, []), name
    assert len(curves) == 12
    assert curves["multistep"][[9, 19, 39]].equal(case.vectors["multistep"][[8, 18, 38]])
    assert curves["multistep_warmup_steps"][0] == 2e-4
    for name in ("multistep_warmup_steps", "multistep_warmup_steps_restarts", "multistep_warmup_iter_restarts"):
        assert curves[name][5:30].equal(curves["multistep"][5:30])
    assert difference(curves["cosine_warmup_iter"][5:20], case.vectors["cosine_restarts_at_period_ends"][5:20]) < 1e-12


def test_kept_timesteps():
    case = Case("dlas-ddim-steps")
    for name, wanted in case.vectors.items():
        method, timesteps, steps = name.split(".")
        sampling = Sampling(Process(timesteps=int(timesteps), spacing="dlas"), int(steps), method, "random")
        assert sampling._timesteps == wanted.tolist(), name
    for timesteps, steps in case.about["ddim_refuses"]:
        with pytest.raises(samestep.InputError, match="no whole stride"):
            Sampling(Process(timesteps=timesteps, spacing="dlas"), steps, "ddim", "random")


def dataset_of(given):
    data = dlas_data.read_dataset(section(given), 1)
    return read_datasets({"data": data.folder, "dataset": data.entry})[0].make()


def test_target_size_resizes_the_whole_picture(tmp_path):
    case = Case("dlas-target-size")
    (tmp_path / "a").mkdir()
    for name in ("1.png", "ref.jpg"):
        shutil.copy(case.folder / "image.png", tmp_path / "a" / name)
    for name, given in case.about["datasets"].items():
        dataset = dataset_of(given | {"paths": str(tmp_path)})
        assert len(dataset) == 1
        case.check(**{f"{name}.{key}": dataset[0][key] for key in ("hq", "lq")})


def test_views_of_signed_pictures_keep_their_dark_half(tmp_path):
    Image.new("RGB", (8, 8), (51, 51, 51)).save(tmp_path / "1.png")
    inner = {"mode": "imagefolder", "paths": str(tmp_path), "target_size": 8, "rgb_n1_to_1": True}
    views = dataset_of({"mode": "byol_dataset", "crop_size": 4, "for_sr": True, "dataset": inner})[0]
    torch.testing.assert_close(views["aug1"], torch.full((3, 4, 4), -0.6))
