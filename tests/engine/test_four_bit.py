"""bitsandbytes' 4-bit layers, on a processor for which it would repack them."""

import json

import pytest
import torch
from torch import nn

import samestep
from harness import TASKS, Command

POINTS = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
SETTINGS = {"steps": 3, "batch_size": 8, "workers": 0, "device": "cpu", "optimizer": {"name": "sgd", "lr": 0.1}}


class Through(samestep.Task):
    """The gradient reaches `first` through the frozen layer, and also round it."""

    def __init__(self, compress_statistics=False):
        from bitsandbytes.nn import Linear4bit

        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(64, 64)
        self.base = Linear4bit(64, 64, bias=False, compress_statistics=compress_statistics).to("cpu")
        self.base.support_avx512bf16_for_cpu = True

    def loss(self, x):
        hidden = self.first(x)
        return (hidden + self.base(hidden) - x).square().mean()


@pytest.mark.parametrize("compress_statistics", [False, True])
def test_evaluations_and_a_resume_leave_the_weights_of_a_plain_loop(compress_statistics, tmp_path):
    plain = Through(compress_statistics)
    optimizer = torch.optim.SGD(plain.first.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        plain.loss(POINTS).backward()
        optimizer.step()

    for stop_at in (2, None):
        job = samestep.Job(Through(compress_statistics), list(POINTS), list(POINTS))
        summary = samestep.Trainer(job, SETTINGS | {"eval": {"every": 1}}, tmp_path).fit(stop_at=stop_at)
    torch.testing.assert_close(job.task.state_dict(), plain.state_dict())
    assert summary["val"]["loss"] == pytest.approx(plain.loss(POINTS).item(), rel=1e-5)


def test_a_layer_that_is_already_repacked_is_refused(tmp_path):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    task = Through()
    task.base.weight.data, _ = _convert_weight_packed_for_cpu(task.base.weight.data, task.base.weight.quant_state)
    with pytest.raises(samestep.InputError, match=r"(?s)repacked base .*Load the model again"):
        samestep.Trainer(samestep.Job(task, list(POINTS)), SETTINGS, tmp_path).fit()


@pytest.mark.slow
def test_qlora_predicts_what_its_exported_adapter_gives(new_run, tmp_path):
    import peft
    import transformers

    from tasks import qlora

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes)).save_pretrained(tmp_path / "base")
    config = {"recipe": f"{TASKS / 'qlora.py'}:build", "options": {"folder": str(tmp_path / "base")}}
    run = new_run(config | SETTINGS, optimizer={"lr": 0.01}, eval={"every": 1}).train()
    Command(["predict", run.out, "--out", tmp_path / "answers.json"], tmp_path).expect(0)
    Command(["export", run.out, "--format", "folder", "--out", tmp_path / "adapter"], tmp_path).expect(0)

    # In training mode nothing is repacked, and this model has no dropout.
    net = peft.PeftModel.from_pretrained(qlora.load(tmp_path / "base"), tmp_path / "adapter").train()
    answers = torch.tensor([line["prediction"] for line in json.loads((tmp_path / "answers.json").read_text())])
    torch.testing.assert_close(answers, net(qlora.TOKENS).logits[:, -1])
