"""Every fault is found before training, at its key."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import samestep
from samestep.recipes.graph.describe import describe
from samestep.recipes.graph.recipe import build

FAKE, PIXEL = "phases.generator.injectors.fake", "phases.generator.losses.pixel"
NOISE = {"type": "noise", "in": "x"}

FAULTS = [
    # Unknown keys, at every level
    ({"dataset.sise": 3}, "dataset.sise", "Did you mean 'size'"),
    ({"val_dataset.sise": 3}, "val_dataset.sise", "Did you mean 'size'"),
    ({"networks.critic.widht": 3}, "networks.critic.widht", "Did you mean 'width'"),
    ({"networks.critic.frozn": True}, "networks.critic.frozn", "Did you mean 'frozen'"),
    ({"networks.critic.weights": {"path": "a", "prefx": "b"}}, "networks.critic.weights.prefx", "unknown key"),
    ({"phases.critic.evry": 2}, "phases.critic.evry", "Did you mean 'every'"),
    ({"phases.critic.optimizer": {"lr": 1}}, "phases.critic.optimizer", "top level, as phases.critic.optimizer"),
    ({f"{FAKE}.emma": True}, f"{FAKE}.emma", "Did you mean 'ema'"),
    ({f"{PIXEL}.wieght": 2}, f"{PIXEL}.wieght", "Did you mean 'weight'"),
    ({"evaluators.scores": {"type": "@Worst", "level": 1}}, "evaluators.scores.level", "unknown key"),
    ({"pictures.fake": {"type": "image", "rang": [0, 1]}}, "pictures.fake.rang", "Did you mean 'range'"),
    ({"vars": {"width": 3}}, "vars.width", "nothing uses $width"),
    ({"networks.critic.width": "$wide"}, "networks.critic.width", "no 'wide'"),
    # Values and types
    ({"networks.critic.width": "wide"}, "networks.critic.width", "valid integer"),
    ({"networks.critic.width": True}, "networks.critic.width", "expected a number, not true"),
    ({f"{PIXEL}.criterion": "l3"}, f"{PIXEL}.criterion", "'l1' or 'l2'"),
    ({f"{PIXEL}.every": 0}, f"{PIXEL}.every", "greater than or equal to 1"),
    ({f"{PIXEL}.after": 5, f"{PIXEL}.before": 4}, PIXEL, "never run"),
    ({f"{PIXEL}.type": "pixx"}, f"{PIXEL}.type", "Did you mean 'pix'"),
    ({f"{PIXEL}.type": None}, PIXEL, "needs a 'type'"),
    ({PIXEL: [1]}, PIXEL, "expected a mapping"),
    ({"networks.critic.type": "absent.py:Net"}, "networks.critic.type", "no file absent.py"),
    ({"networks.critic.type": "no_such_package.nets:Net"}, "networks.critic.type", "no module"),
    ({"networks.critic.type": "./nets:Net"}, "networks.critic.type", "A file is written ./nets.py"),
    ({"networks.critic.type": "@mpl"}, "networks.critic.type", "Did you mean 'mlp'"),
    ({"networks.critic": {"type": lambda: 3}}, "networks.critic.type", "torch.nn.Module"),
    ({"networks.critic": {"type": "@Headed"}}, "networks.critic", "needs the key 'body'"),
    ({"dataset": None}, "dataset", "needed"),
    ({"dataset.size": 0}, "dataset", "empty"),
    ({"data": "photos"}, "data", "no parameter 'data'"),
    ({"sort_by_length": True}, "sort_by_length", "length(index)"),
    ({"trim": True}, "trim", "x_lengths"),
    # The state
    ({f"{PIXEL}.in": ["fak", "y"]}, f"{PIXEL}.in", "Did you mean 'fake'"),
    ({f"{FAKE}.in": "z", "phases.critic.injectors.z": NOISE}, f"{FAKE}.in", "It comes later"),
    ({f"{FAKE}.after": 1000}, f"{PIXEL}.in", "at step 0"),
    ({f"{FAKE}.before": 1000}, f"{PIXEL}.in", "at step 1001"),
    ({f"{FAKE}.every": 2}, f"{PIXEL}.in", "at step 1"),
    ({f"{FAKE}.only": "train", "val_dataset": {}}, f"{PIXEL}.in", "in an evaluation"),
    ({"phases.generator.before": 70}, "phases.critic.losses.gan.in", "at step 71"),
    ({"phases.critic.requires": "faek"}, "phases.critic.requires", "nothing has produced"),
    ({"pictures.faek": "image"}, "pictures.faek.in", "nothing has produced"),
    ({"phases.critic.injectors.y": NOISE}, "phases.critic.injectors.y", "the data set gives it too"),
    ({"phases.critic.injectors.z": {**NOISE, "out": "fake"}}, "phases.critic.injectors.z.out", "defined twice"),
    ({f"{PIXEL}.in": "fake"}, f"{PIXEL}.in", "nothing is given for 'target'"),
    ({f"{FAKE}.in": ["x", "y"]}, f"{FAKE}.in", "too many for 'generator'"),
    ({f"{FAKE}.method": "encode"}, f"{FAKE}.method", "no such method"),
    ({f"{FAKE}.args": {"heat": 2}}, f"{FAKE}.args.heat", "does not take"),
    # Networks and optimisers
    ({f"{FAKE}.network": "generater"}, f"{FAKE}.network", "Did you mean 'generator'"),
    ({"phases.critic": None}, "networks.critic", "it has no optimiser"),
    ({"phases.critic.trains": []}, "phases.critic", "trains no network"),
    ({"phases.critic.trains": "generator"}, "phases.critic", "arrives without gradients"),
    ({"phases.critic.losses.gan": None}, "phases.critic", "no loss"),
    ({"networks.critic.frozen": True}, "phases.critic", "frozen"),
    ({"networks.critic": {"type": "torch.nn:Tanh"}}, "phases.critic", "no parameter to train"),
    ({"networks.critic": {"type": "@Headed", "body": "critic"}}, "networks.critic", "wraps itself"),
    ({"networks.ema": {"type": "@mlp", "frozen": True}}, "networks.ema", "Choose another"),
    ({"phases.critic.losses.lr": {"type": "direct", "in": "x"}}, "phases.critic.losses.lr", "Choose another"),
    ({"phases.critic.injectors.z": {"type": nn.PReLU, "in": "x"}}, "phases.critic.injectors.z", "no optimiser"),
    ({"phases.critic.losses.gan.weight": 0}, "phases.critic", "never update 'critic'"),
    ({"phases.critic.before": 5, "networks.critic.after": 6}, "phases.critic", "never update 'critic'"),
    ({"phases.generator.after": 9, "phases.critic.after": 9, f"{PIXEL}.before": 8}, PIXEL, "active at no step"),
    ({f"{PIXEL}.only": "eval", "evaluators.scores": "@Worst"}, f"{PIXEL}.only", "val_losses: true"),
    ({"phases": {}}, "phases", "needs a phase"),
]


@pytest.mark.parametrize(("changes", "key", "text"), FAULTS, ids=[key for _, key, _ in FAULTS])
def test_a_fault_is_named_with_its_key(toy_job, changes, key, text):
    with pytest.raises(samestep.InputError) as caught:
        toy_job(changes)
    assert caught.value.key == f"options.{key}" and text in str(caught.value)


def test_no_network_is_built_before_the_names_are_checked(toy_job):
    with pytest.raises(samestep.InputError, match="nothing has produced"):
        toy_job({"networks.critic": {"type": lambda: pytest.fail("built")}, f"{PIXEL}.in": ["fak", "y"]})


def test_pictures_that_would_never_be_drawn_get_a_warning(toy_job, caplog):
    toy_job({"pictures.fake": "histogram", "pictures_every": 5})
    assert not caplog.text
    toy_job({"pictures.fake": "histogram"})
    assert "no picture is drawn" in caplog.text


def test_a_variable_reaches_every_use(toy_job):
    task = toy_job({"vars.width": 9, "networks.critic.width": "$width", "networks.generator.width": "$width"}).task
    assert task.critic[0].out_features == task.generator[0].out_features == 9


def test_null_means_the_default_or_removes_an_entry(toy_job):
    job = toy_job({"networks.critic.width": None, "phases.generator.losses.gan": None, f"{PIXEL}.weight": None})
    assert job.task.critic[0].out_features == 6
    assert job.metadata["order"] == ["generator.fake", "generator.pixel", "critic.gan"]


timings = st.fixed_dictionaries(
    {}, optional={"after": st.integers(0, 8), "before": st.integers(12, 30), "every": st.integers(1, 4)}
)


@given(timings, timings, timings)
def test_the_check_agrees_with_trying_every_step(toy_gan, writer, phase, reader):
    def active(timing, step):
        return timing.get("after", 0) <= step <= timing.get("before", step) and step % timing.get("every", 1) == 0

    changes = {
        "phases.generator.injectors.z": {**NOISE, **writer},
        "phases.critic.losses.z": {"type": "direct", "in": "z", **reader},
        **{f"phases.critic.{key}": value for key, value in phase.items()},
    }
    if all(active(writer, step) for step in range(100) if active(phase, step) and active(reader, step)):
        build(**toy_gan(changes))
    else:
        with pytest.raises(samestep.InputError, match="nothing has produced 'z'"):
            build(**toy_gan(changes))


def test_the_graph_is_printed(toy_gan):
    changes = {"val_dataset": {}, "phases.generator.losses.gan.after": 100, "phases.critic.every": 2}
    assert describe(**toy_gan({**changes, "pictures.fake": "histogram"})).splitlines() == [
        "data",
        "  train  graph_parts.py:Pairs  -> x, y, name",
        "  val    graph_parts.py:Pairs  -> x, y, name",
        "",
        "networks",
        "  generator  graph_parts.py:mlp  trained by generator",
        "  critic     graph_parts.py:mlp  trained by critic",
        "",
        "phase generator (trains generator)",
        "  fake              generator                       x -> fake",
        "  loss pixel × 0.5  pix                             fake, y",
        "  loss gan × 0.1    graph_parts.py:fooling(critic)  fake       after 100",
        "",
        "phase critic (trains critic, every 2)",
        "  loss gan × 1  graph_parts.py:Telling(critic)  y, fake",
        "",
        "evaluation",
        "  the training losses",
        "",
        "pictures",
        "  fake  histogram  fake",
    ]
