"""DeepCAM, SIMPL and Auto-DeepLab: their numbers, going on from their checkpoints, and going back."""

import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import harness
import samestep
from samestep.compat import autodeeplab, deepcam, simpl
from samestep.recipes.climate import upstream as climate
from samestep.recipes.climate.network import DeepCam
from samestep.recipes.climate.synthetic import write_set
from samestep.recipes.forecasting import upstream as forecasting
from samestep.recipes.forecasting.batch import Sample, collate
from samestep.recipes.forecasting.scene import Scene
from samestep.recipes.segmentation import upstream as segmentation
from upstream_cases import Case, difference, job_of

BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def bare(weights, prefix="module."):
    return {name.removeprefix(prefix): value for name, value in weights.items()}


def tapped(net, inputs, **modules):
    seen = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    with torch.no_grad():
        return {"output": net.eval()(inputs)} | seen


@pytest.mark.slow
def test_deepcams_numbers():
    case, net = Case("deepcam"), DeepCam()
    net.load_state_dict(bare(climate.from_upstream(net, bare(case.weights())), "net."))
    found = tapped(net, case.vectors["input"], both=net.backbone)
    case.check(output=found["output"], backbone=found["both"][0], low_level=found["both"][1])


@pytest.mark.parametrize("name", ["simpl-av1", "simpl-av2"])
def test_simpls_numbers(name, tmp_path):
    case = Case(name)
    torch.save({"state_dict": case.weights()}, tmp_path / "old.tar")
    net, given = forecasting.import_weights(tmp_path / "old.tar", None).net.eval(), case.vectors
    poses = torch.cat([given["anchor_points"], given["anchor_directions"]], 1).double().numpy()
    scene = Scene(*[np.ones(3, bool)] * 10)._replace(
        actor_poses=poses[:3], history=given["actors"].mT.numpy(), lane_poses=poses[3:], lanes=given["lanes"].numpy()
    )
    forecast = net(collate([Sample(0, "", scene)]))
    # SIMPL divides a curve's slope by 60 steps, though the curve spans 59.
    slower = 59 / 60 if name == "simpl-av2" else 1
    case.check(probabilities=forecast.probabilities, positions=forecast.positions)
    case.check(velocities=forecast.velocities * slower)


@pytest.fixture
def cityscapes(tmp_path):
    for split, number in [("train", n) for n in range(4)] + [("val", 0)]:
        ids = np.random.default_rng(number).choice([0, 7, 26], (6, 8)).astype(np.uint8).repeat(6, 0).repeat(6, 1)
        for kind, ending, values in (("leftImg8bit", "", ids * 9), ("gtFine", "_labelIds", ids)):
            (folder := tmp_path / "data" / kind / split / "town").mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / f"{number}_{kind}{ending}.png")
    return f"--data {tmp_path / 'data'} --batch_size 2 --crop_size 33 "


SHAPES = {
    "autodeeplab-s": "--filter_multiplier 20",
    "autodeeplab-no-abn-affine": "--filter_multiplier 8 --initial-fm 16 --use-ABN false --affine true",
}


def is_affine_abn(name, layer):
    return name.endswith(".abn") and layer.affine


@pytest.mark.parametrize("name", SHAPES)
def test_autodeeplabs_numbers_both_ways(name, cityscapes):
    case = Case(name)
    job, _ = job_of(autodeeplab.translate((cityscapes + SHAPES[name]).split(), 1))
    net, theirs = job.task.net, bare(case.weights())
    job.task.load_state_dict(job.adapt_weights(theirs))
    taps = {"third_cell": net.cells[2], "last_cell": net.cells[-1], "aspp": net.aspp}
    # The compiled norm ignores its weight's sign, so that does not come back.
    scales = {
        segmentation._names(net)[f"{norm}.weight"] for norm, layer in net.named_modules() if is_affine_abn(norm, layer)
    }
    unsigned = {key: value.abs() if key in scales else value for key, value in theirs.items()}
    torch.testing.assert_close(segmentation.to_upstream(net), unsigned, atol=1e-6, rtol=0)
    if name == "autodeeplab-s":  # real files are those of the compiled norm; the taps, of the plain one
        case.check(output_in_place=tapped(net, case.vectors["input"])["output"])
        net.load_state_dict(bare(segmentation._renamed(net, theirs), "net."), strict=False)
    case.check(**tapped(net, case.vectors["input"], **taps))


def test_a_negative_scale_survives_the_way_back(cityscapes):
    line = cityscapes + "--filter_multiplier 2 --initial-fm 4 --affine"
    job, _ = job_of(autodeeplab.translate(line.split(), 1), "options.aspp_bn_eps=1e-5", "options.aspp_width=4")
    for name, tensor in job.task.state_dict().items():
        if name.endswith(("abn.weight", "abn.running_mean")):
            tensor.copy_(torch.randn_like(tensor).sign() * (0.5 + torch.rand_like(tensor)))
    images = torch.randn(1, 3, 33, 33)
    before = tapped(job.task.net, images)["output"]
    job.task.load_state_dict(job.adapt_weights(segmentation.to_upstream(job.task.net)))
    assert difference(tapped(job.task.net, images)["output"], before) < 1e-5


def plain_optimizer(weights, make):
    leaves = {
        name: value.clone() if name.endswith(BUFFERS) else nn.Parameter(value.clone())
        for name, value in weights.items()
    }
    return leaves, make([leaf for leaf in leaves.values() if isinstance(leaf, nn.Parameter)])


def learnt_state(weights, make):
    """As after three updates, each parameter's being unlike the others'."""
    _, optimizer = plain_optimizer(weights, make)
    generator = torch.manual_seed(0)
    for _ in range(3):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.randn(parameter.shape, generator=generator) / 10
        optimizer.step()
    return optimizer.state_dict()


def check_one_update(job, config, out, weights, state, make, step, lr):
    """The plain side trains the file's own tensors, with the file's own optimiser."""
    batches, loss = [], job.task.loss
    job.task.loss = lambda batch: (batches.append(batch), loss(batch))[1]
    summary = samestep.Trainer(job, config | {"eval": {"every": None}}, out).fit(stop_at=step + 1)
    assert summary["step"] == step + 1 and harness.Run(out).events("start")[0]["step"] == step
    leaves, optimizer = plain_optimizer(bare(weights), make)
    optimizer.load_state_dict(state)
    optimizer.param_groups[0]["lr"] = lr
    job.task.forward = lambda batch: loss(batch)["loss"]
    torch.func.functional_call(job.task, dict(job.adapt_weights(leaves)), (batches[-1],)).backward()
    optimizer.step()
    start, plain, ours = job.adapt_weights(bare(weights)), job.adapt_weights(leaves), samestep.load_weights(out)
    moves = [(ours[name] - start[name], plain[name] - start[name]) for name, _ in job.task.named_parameters()]
    ours, plain = (torch.cat([move.flatten() for move in side]).detach() for side in zip(*moves, strict=True))
    assert plain.abs().max() > lr / 10 and difference(ours, plain) < 1e-3


@pytest.mark.parametrize(
    ("name", "prefix", "position", "step"),
    [
        ("autodeeplab-no-abn-affine", "module.", {"epoch": 3}, 6),
        pytest.param("autodeeplab-s", "module.", {"epoch": 3}, 6, marks=pytest.mark.slow),
        pytest.param("autodeeplab-s", "", {"epoch": 3, "iter": 7}, 7, marks=pytest.mark.slow),
    ],
)
def test_autodeeplab_goes_on_from_its_checkpoint(tmp_path, cityscapes, name, prefix, position, step):
    def make(parameters):
        return torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=1e-4)

    weights = {prefix + key: value for key, value in bare(Case(name).weights()).items()}
    weights[f"{prefix}encoder.stem0.1.{'' if name.endswith('-s') else 'op.0.'}weight"][::2] *= -1
    state = learnt_state(weights, make)
    torch.save({**position, "state_dict": weights, "optimizer": state}, tmp_path / "old.pth")
    line = f"{cityscapes} {SHAPES[name]} --resume {tmp_path / 'old.pth'} --epochs 10 --warmup-iters 0"
    job, config = job_of(autodeeplab.translate(line.split(), 1), "options.dropout=[0,0]", "memory_format=as_built")
    check_one_update(job, config, tmp_path / "run", weights, state, make, step, 0.05 * (1 - step / 20) ** 0.9)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 1e-3, eps=1e-6, weight_decay=0.01)


SMALL = ("options.width=0.03", "options.middle_blocks=1")


@pytest.fixture
def old_deepcam(tmp_path):
    write_set(tmp_path / "data", {"train": 8, "validation": 2}, (32, 48))
    named = climate.to_upstream(DeepCam(16, 0.03, 1))
    weights = {f"module.{name}": named[name] for name in sorted(named)}  # in another order than ours
    content = {"step": 4, "epoch": 1, "model": weights, "optimizer": learnt_state(weights, adamw)}
    torch.save(content, tmp_path / "old.cpt")
    line = f"--data_dir_prefix {tmp_path / 'data'} --checkpoint {tmp_path / 'old.cpt'} --local_batch_size 2 "
    return content, line + "--weight_decay 0.01 --lr_schedule type=multistep,milestones=3,decay_rate=0.1 --max_epochs 2"


def test_deepcam_goes_on_from_its_checkpoint(tmp_path, old_deepcam):
    content, line = old_deepcam
    job, config = job_of(deepcam.translate([*line.split(), "--optimizer", "AdamW"], 1), *SMALL)
    check_one_update(job, config, tmp_path / "run", content["model"], content["optimizer"], adamw, 4, 1e-4)


def test_apexs_lamb_counts_its_steps_by_group_and_the_file_counts_micro_batches(tmp_path, old_deepcam):
    content, line = old_deepcam
    content["optimizer"]["param_groups"][0]["step"] = 2
    for entry in content["optimizer"]["state"].values():
        del entry["step"]
    torch.save(content, tmp_path / "old.cpt")
    line += " --optimizer LAMB --gradient_accumulation_frequency 2"
    job, config = job_of(deepcam.translate(line.split(), 1), *SMALL)
    assert next(samestep.Trainer(job, config, tmp_path / "run").steps()) == 3
    stored = samestep.load_weights(tmp_path / "run/checkpoints/step-00000003/optimizers.safetensors")
    assert stored["main"]["groups"][0]["step"] == 3


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        (["options.middle_blocks=2"], r"not in the file: net.backbone.middle.1"),
        (["optimizer={name: sgd}"], "state of Adam or LAMB"),
        (["steps=3"], "step 4, past its length of 3"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_nothing_is_written(tmp_path, old_deepcam, overrides, text):
    job, config = job_of(deepcam.translate(old_deepcam[1].split(), 1), *SMALL, *overrides)
    with pytest.raises(samestep.InputError, match=text):
        samestep.Trainer(job, config, tmp_path / "run").fit()
    assert {file.name for file in tmp_path.glob("run/*")} <= {".lock"}


def test_the_same_command_resumes_when_the_checkpoint_is_gone(tmp_path, old_deepcam):
    words = ["compat", "deepcam", *old_deepcam[1].split(), "--optimizer", "AdamW", "--max_inter_threads", 0]
    words += [f"--set={key}" for key in (*SMALL, "bitwise=true", "steps=6", "epochs=null")]
    whole = harness.Command([*words, "--out", "whole"], tmp_path).expect(0, "Going on from step 4.")
    assert "The checkpoint's rate for 'main' was 0.001, and this run's schedule goes on at 0.0001" in whole.output
    harness.Command([*words, "--out", "cut", "--stop-at", 5], tmp_path).expect(75)
    (tmp_path / "old.cpt").unlink()
    harness.Command([*words, "--out", "cut"], tmp_path).expect(0, "Resuming from step 5.")
    torch.testing.assert_close(*(harness.Run(tmp_path / name).weights() for name in ("cut", "whole")), atol=0, rtol=0)


@pytest.fixture
def old_simpl(tmp_path):
    weights = Case("simpl-av2").weights()
    state = learnt_state(weights, torch.optim.Adam)
    state["param_groups"][0]["lr"] = np.sqrt(2) * 1e-3
    torch.save({"epoch": 1, "state_dict": weights, "opt_state": state}, tmp_path / "old.tar")
    line = f"--features_dir {harness.real_data('argoverse2')}/ --train_batch_size 2 --val_batch_size 16 --use_cuda "
    return weights, state, line + f"--adv_cfg_path config.simpl_av2_cfg --model_path {tmp_path / 'old.tar'}"


def test_simpl_goes_on_from_its_checkpoint(tmp_path, old_simpl):
    weights, state, line = old_simpl
    job, config = job_of(simpl.translate([*line.split(), "--resume"], 1), "options.dropout=0", "options.max_tokens=12")
    step, lr = 2 * (len(job.train) // 2), 1e-4 + 9e-4 * 2 / 5
    check_one_update(job, config, tmp_path / "run", weights, state, torch.optim.Adam, step, lr)


@pytest.mark.slow
def test_simpls_evaluation_line_scores_the_file_and_an_export_is_such_a_file(tmp_path, old_simpl):
    weights, _, line = old_simpl
    line = ["compat", "simpl", *line.split(), "--set", "options.max_tokens=12", "--set", "workers=0"]

    def scores(*words):
        output = harness.Command(words, tmp_path).expect(0).output
        return json.loads(output[output.index("{") : output.rindex("}") + 1])

    scored = scores(*line, "--nproc", 2)
    assert not (tmp_path / "saved_models").exists()
    harness.Command([*line, "--resume", "--stop-at", 0, "--out", "run"], tmp_path).expect(75)
    assert scores("eval", "run")["brier_fde_k"] == pytest.approx(scored["brier_fde_k"], rel=1e-5)
    harness.Command(["export", "run", "--out", "new.tar"], tmp_path).expect(0)
    exported = torch.load(tmp_path / "new.tar", weights_only=True)
    torch.testing.assert_close(exported["state_dict"], weights, atol=0, rtol=0)
    for make in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        plain_optimizer(weights, make)[1].load_state_dict(exported["opt_state"])
    again = simpl.translate([*line[2:-4], "--model_path", str(tmp_path / "new.tar"), "--resume"], 1)
    assert "resume_from" not in again.config["options"] and again.config["init_from"]["path"].endswith("new.tar")


@pytest.mark.parametrize("module", ["config.simpl_cfg", "config.simpl_av2_cfg"])
@pytest.mark.parametrize("processes", [1, 4])
def test_simpls_launch_lines_train_or_score(module, processes):
    both = f"--features_dir scenes/ --train_batch_size 16 --val_batch_size 16 --use_cuda --adv_cfg_path {module}"
    scoring = simpl.translate(f"{both} --model_path saved_models/old.tar".split(), processes)
    assert scoring.only_evaluates and scoring.config["init_from"]["path"].endswith("saved_models/old.tar")
    training = simpl.translate(
        f"{both} --val_interval 2 --train_epoches 50 --data_aug --logger_writer".split(), processes
    )
    assert not training.only_evaluates and training.config["batch_size"] == 16 * processes


@pytest.mark.slow
def test_autodeeplabs_bare_weights_are_scored_used_and_given_back(tmp_path, cityscapes):
    name = "autodeeplab-no-abn-affine"
    torch.save(bare(weights := Case(name).weights()), tmp_path / "iter_50_naive_model.pth")
    line = ["compat", "autodeeplab", *f"{cityscapes} {SHAPES[name]} --resume iter_50_naive_model.pth".split()]
    harness.Command([*line, "--eval-only"], tmp_path).expect(0, '"miou"')
    harness.Command([*line, "--stop-at", 0, "--out", "run"], tmp_path).expect(75, "only the weights")
    harness.Command(["predict", "run", "data/leftImg8bit/val", "--out", "masks"], tmp_path).expect(0)
    assert list(tmp_path.glob("masks/**/*.png"))
    harness.Command(["export", "run", "layout=checkpoint", "--out", "new.pth"], tmp_path).expect(0)
    torch.testing.assert_close(
        torch.load(tmp_path / "new.pth", weights_only=True)["state_dict"], weights, atol=0, rtol=0
    )


@pytest.mark.parametrize(("wireup", "processes"), [("dummy", 1), ("nccl-openmpi", 1024)])
def test_deepcams_launch_lines_translate(wireup, processes):
    line = f"""--wireup_method {wireup} --run_tag try --data_dir_prefix /data --output_dir /out --model_prefix seg
        --optimizer LAMB --adam_eps 1e-6 --start_lr 0.0055
        --lr_schedule type="multistep",milestones="800",decay_rate="0.1"
        --lr_warmup_steps 400 --lr_warmup_factor 1. --weight_decay 1e-2 --logging_frequency 10 --save_frequency 0
        --max_epochs 200 --max_inter_threads 4 --seed 1700000000 --batchnorm_group_size 1 --local_batch_size 2"""
    config = deepcam.translate(shlex.split(line), processes).config
    assert (config["optimizer"]["eps"], config["batch_size"], config["schedule"]["warmup"]) == (
        1e-6,
        2 * processes,
        400,
    )
