import csv
import math

import made_up_scenes as made
import numpy as np
import pytest
import torch
from made_up_scenes import av2_lane, av2_track, batch_of, read_scene
from plain_simpl import PlainSimpl

import harness
import samestep
from samestep.recipes.forecasting.batch import to_city, to_device
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.network import Simpl
from samestep.recipes.forecasting.recipe import build
from samestep.recipes.forecasting.scene import nearest_tokens
from samestep.recipes.forecasting.upstream import import_weights


def imported(plain, folder, output=None):
    torch.save({"epoch": 3, "state_dict": plain.state_dict(), "opt_state": {}}, folder / "ckpt.tar")
    return import_weights(folder / "ckpt.tar", output).net


def random_plain(version, output, dropout=0.1):
    """With norms and biases away from their initial ones and zeros, which would hide a mix-up."""
    torch.manual_seed(0)
    plain = PlainSimpl(version, output, dropout)
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return plain


def some_scenes(version, folder):
    if version == "av2":
        data = harness.real_data("argoverse2")
        return [nearest_tokens(read_scene(data, index=index), tokens) for index, tokens in enumerate((40, 12, 23))]
    made.write_av1_map(made.write_av1(folder, train=1))
    return [read_scene(folder), read_scene(harness.real_data("argoverse1")), nearest_tokens(read_scene(folder), 1)]


@pytest.mark.parametrize(
    ("version", "output", "count"),
    [
        ("av1", "raw", 1_827_965),
        ("av1", "bezier", 1_821_773),
        ("av1", "monomial", 1_821_773),
        ("av2", "bezier", 2_646_481),
        ("av2", "monomial", 2_646_481),
        ("av2", "raw", 2_659_897),
    ],
)
@torch.no_grad()
def test_the_batched_network_is_the_plain_one(tmp_path, version, output, count):
    plain, scenes = random_plain(version, output).eval(), some_scenes(version, tmp_path)
    net = imported(plain, tmp_path, output).eval()
    assert sum(parameter.numel() for parameter in net.parameters()) == count
    assert len(net.state_dict()) == {"av1": 222, "av2": 240}[version]
    positions, velocities, probabilities = map(torch.cat, zip(*map(plain, scenes), strict=True))
    forecast = net(batch_of(*scenes))
    torch.testing.assert_close(forecast.positions, positions, rtol=0, atol=1e-5)
    torch.testing.assert_close(forecast.probabilities, probabilities, rtol=0, atol=1e-5)
    torch.testing.assert_close(forecast.velocities, velocities, rtol=0, atol=1e-4)  # differences over 0.1 s


def test_so_are_its_gradients(tmp_path):
    plain, scenes = random_plain("av1", "bezier", dropout=0).double(), some_scenes("av1", tmp_path)
    net = imported(plain, tmp_path).double().eval()
    sum(tensor.sin().sum() for tensor in net(batch_of(*scenes))).backward()
    sum(tensor.sin().sum() for scene in scenes for tensor in plain(scene)).backward()
    for parameter in plain.parameters():
        parameter.data = parameter.grad
    for (name, mine), theirs in zip(net.named_parameters(), imported(plain, tmp_path).parameters(), strict=True):
        torch.testing.assert_close(mine.grad.float(), theirs.data, rtol=1e-5, atol=1e-6, msg=name)


@torch.no_grad()
def test_dropout_falls_where_the_plain_one_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p=0.5, training=True, inplace=False: x * (1 - p))
    plain, scene = random_plain("av1", "raw"), some_scenes("av1", tmp_path)[0]
    for module in plain.modules():
        if isinstance(module, torch.nn.MultiheadAttention):  # only this path of it calls the function above
            module.register_forward_pre_hook(lambda _, args, __: (args, {"need_weights": True}), with_kwargs=True)
    torch.testing.assert_close(imported(plain, tmp_path)(batch_of(scene))[0], plain(scene)[0], rtol=0, atol=1e-5)


def random_network(name, version, layers=4):
    net = Simpl(Design(version, "bezier", name, fusion_layers=layers)).eval()
    if name == "compact":
        net.decoder.context.reset_parameters()  # from zero, which would hide the scene
    return net.double()


@pytest.mark.parametrize(("network", "layers"), [("simpl", 4), ("compact", 1)])
@torch.no_grad()
def test_a_forecast_does_not_depend_on_the_rest_of_the_batch(tmp_path, network, layers):
    net, scenes = random_network(network, "av2", layers), some_scenes("av2", tmp_path)
    alone = [net(batch_of(scene)) for scene in scenes]
    for together, parts in zip(net(batch_of(*scenes)), zip(*alone, strict=True), strict=True):
        torch.testing.assert_close(together, torch.cat(parts), rtol=0, atol=1e-5)


ANGLE = 2.1


def turned(x, y):
    return x * math.cos(ANGLE) - y * math.sin(ANGLE), x * math.sin(ANGLE) + y * math.cos(ANGLE)


def moved(x, y):
    return turned(x + 1234.5, y - 4321.0)


def move_av1(data, folder):
    header, *rows = csv.reader((data / "train" / "1.csv").read_text().splitlines())
    rows = [[*row[:3], *moved(float(row[3]), float(row[4])), row[5]] for row in rows]
    made.write_file(folder / "train" / "1.csv", made.csv_text(rows, header))


def move_av2(data, folder):
    rows, lanes = made.av2_content(min((data / "train").iterdir()))
    for row in rows:
        row["position_x"], row["position_y"] = moved(row["position_x"], row["position_y"])
        row["velocity_x"], row["velocity_y"] = turned(row["velocity_x"], row["velocity_y"])
        row["heading"] = math.remainder(row["heading"] + ANGLE, math.tau)
    for point in made.boundary_points(lanes):
        point["x"], point["y"] = moved(point["x"], point["y"])
    made.write_av2(folder, rows, lanes)


@pytest.mark.parametrize(("version", "move"), [("av1", move_av1), ("av2", move_av2)])
@torch.no_grad()
def test_a_forecast_moves_and_turns_with_its_scene(tmp_path, version, move):
    data, net = harness.real_data(f"argoverse{version[-1]}"), random_network("simpl", version)
    move(data, tmp_path)
    here, there = batch_of(read_scene(data)), batch_of(read_scene(tmp_path))
    first, second = net(here), net(there)
    expected = torch.stack(moved(*to_city(first.positions, here.actor_poses).unbind(-1)), -1)
    torch.testing.assert_close(to_city(second.positions, there.actor_poses), expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(second.probabilities, first.probabilities, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "lanes"),
    [("pedestrian", []), ("vehicle", [av2_lane((3, 3), (3, 3))]), ("vehicle", [av2_lane((0, 0), (5, 0))] * 2)],
    ids=["empty map", "lane of zero length", "lanes that coincide"],
)
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("network", ["simpl", "compact"])
def test_one_standing_actor_trains_without_nan(tmp_path, kind, lanes, bf16, network):
    job = build(
        made.write_av2(tmp_path, av2_track("focal", 3, (3, 3), (0, 0), kind=kind), lanes), network=network, width=16
    )
    with torch.autocast("cpu", enabled=bf16):
        losses = job.task.loss(job.collate([job.train[0]]))
    losses["loss"].backward()
    gradients = [parameter.grad for parameter in job.task.parameters() if parameter.grad is not None]
    assert losses["loss"].dtype == torch.float32 and len(gradients) > 50
    assert all(tensor.isfinite().all() for tensor in [*losses.values(), *gradients])


def test_a_file_that_is_not_upstreams_is_refused(tmp_path):
    plain = PlainSimpl("av1", "raw")
    with pytest.raises(samestep.InputError, match="forecasts raw points"):
        imported(plain, tmp_path, "bezier")
    plain.lane_net.proj[0] = torch.nn.Linear(11, 128)
    with pytest.raises(samestep.InputError, match=r"lane_net\.proj\.0\.weight should have the shape \(128, 10\)"):
        imported(plain, tmp_path)
    with pytest.raises(samestep.InputError, match="does not hold SIMPL's weights"):
        imported(torch.nn.Linear(2, 2), tmp_path)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(tmp_path):
    task = build(harness.real_data("argoverse2"), pictures=0).task.eval()
    batch = batch_of(*some_scenes("av2", tmp_path))
    expected = task.evaluate(batch)
    found = task.cuda().evaluate(to_device(batch, torch.device("cuda")))
    for name in ("brier_fde_k", "world_minfde"):
        np.testing.assert_allclose(found[name].detach().cpu(), expected[name].detach(), atol=1e-2)
