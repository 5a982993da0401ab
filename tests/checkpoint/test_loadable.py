"""What is saved can be resumed, and what `load_state_dict` takes can start a run."""

import copy

import pytest
import torch
from torch import nn

import samestep
from harness import Run, assert_same_bits
from small_tasks import DATA, Fit, train

SETTINGS = {"steps": 4, "batch_size": 4, "workers": 0, "device": "cpu", "ema": {"decay": 0.5}, "log": {"every": 1}}


class SetLater(Fit):
    def __init__(self, first=None, persistent=True):
        super().__init__()
        self.register_buffer("centre", first, persistent=persistent)

    def loss(self, x):
        centre = 0 if self.centre is None else self.centre.sum(0)
        return {"loss": (self.net(x) - centre).square().mean(), "sums": {"x": x.mean(0, keepdim=True)}}

    def after_update(self, phase, sums, gather):
        self.centre = sums["x"] if self.centre is None else torch.cat([self.centre, sums["x"]])


class Cleared(SetLater):
    def after_update(self, phase, sums, gather):
        self.centre = None if self.step < 2 else sums["x"]


class RegisteredLater(Fit):
    def before_step(self):
        if self.step == 1:
            self.register_buffer("scale", torch.rand(()))

    def loss(self, x):
        return super().loss(x) * getattr(self, "scale", 1)


@pytest.mark.parametrize(
    "make",
    [
        SetLater,
        lambda: SetLater(persistent=False),
        lambda: SetLater(DATA[:1].clone()),
        lambda: Cleared(DATA[:1].clone()),
        RegisteredLater,
    ],
    ids=["from none", "not persistent", "growing", "cleared", "registered"],
)
def test_a_buffer_that_a_hook_sets_resumes(make, tmp_path):
    for name, stop_at in (("unbroken", None), ("resumed", 2), ("resumed", None)):
        samestep.Trainer(samestep.Job(make(), DATA), SETTINGS, tmp_path / name).fit(stop_at=stop_at)
    assert_same_bits(Run(tmp_path / "resumed"), Run(tmp_path / "unbroken"))


class Widened(Fit):
    def before_step(self):
        if self.step == 1:
            self.more = nn.Linear(4, 4)


class WriteOnly(Fit):
    def get_extra_state(self):
        return {"step": self.step}


@pytest.mark.parametrize(("task", "named"), [(Widened, "more.weight"), (WriteOnly, "_extra_state")])
def test_what_could_never_be_loaded_is_refused_at_its_first_save(task, named, tmp_path):
    with pytest.raises((samestep.InputError, samestep.RunError), match=named):
        train(tmp_path, task(), steps=9, checkpoint={"every": 2})
    assert not Run(tmp_path).checkpoints() and Run(tmp_path).weights() and Run(tmp_path).summary()["step"] == 2


@pytest.mark.slow
def test_qlora_resumes(tmp_path):
    import peft
    import transformers

    from architectures import zoo

    config = transformers.LlamaConfig(**zoo.DECODER | {"hidden_size": 64, "intermediate_size": 64})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    for name, stop_at in (("unbroken", None), ("resumed", 2), ("resumed", None)):
        torch.manual_seed(0)
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", quantization_config=four_bits)
        task = zoo.Wrapped(peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")), zoo.own_loss)
        job = samestep.Job(task, [zoo.tokens(n) for n in range(8)])
        samestep.Trainer(job, SETTINGS, tmp_path / name).fit(stop_at=stop_at)
    assert_same_bits(Run(tmp_path / "resumed"), Run(tmp_path / "unbroken"))


def loss_from(task, state, folder, **settings):
    torch.save(state, file := folder / "weights.pth")
    config = {"init_from": {"path": str(file), "strict": True, **settings}, "workers": 0}
    return samestep.Trainer(samestep.Job(task, val=DATA), config).evaluate()["loss"]


@pytest.mark.parametrize(
    "spelling",
    [
        "_orig_mod.module.net.",
        "module._orig_mod.net.",
        "net._orig_mod.",
        "net._checkpoint_wrapped_module.",
        "net.module.",
    ],
)
def test_keys_of_a_compiled_or_wrapped_network_load(spelling, tmp_path):
    source = Fit().requires_grad_(False)
    source.net[0].weight.add_(1)
    state = {key.replace("net.", spelling): value for key, value in source.state_dict().items()}
    assert loss_from(Fit(), state, tmp_path) == pytest.approx(source.loss(DATA).item())


def test_plain_keys_load_into_a_compiled_network(tmp_path):
    source, task = Fit().requires_grad_(False), Fit()
    source.net[0].weight.add_(1)
    task.net = torch.compile(task.net, backend="eager")
    assert loss_from(task, source.state_dict(), tmp_path) == pytest.approx(source.loss(DATA).item())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_keys_that_a_load_hook_renames_load(tmp_path):
    old, new = Fit(), Fit()
    old.net[0] = nn.utils.weight_norm(copy.deepcopy(old.net[2]))
    nn.utils.parametrizations.weight_norm(new.net[0])
    assert loss_from(new, old.state_dict(), tmp_path) == pytest.approx(old.loss(DATA).item())
