"""Tasks that are built on the meta device, and checkpoints that are written in parts."""

import json

import pytest
import torch
from torch import nn

import samestep
from harness import TASKS, Command, assert_same_bits
from tasks import on_meta

STACK = {
    "recipe": f"{TASKS / 'on_meta.py'}:build",
    "steps": 4,
    "batch_size": 8,
    "micro_batch_size": 2,
    "workers": 0,
    "bitwise": True,
    "ema": {"decay": 0.5},
    "optimizer": {"clip_norm": 0.1},
    "eval": {"every": 2, "weights": "ema"},
    "checkpoint": {"every": 1},
    "log": {"every": 1},
}


def test_any_count_and_mode_starts_alike_and_resumes_a_checkpoint_in_parts(new_run, unbroken, tmp_path):
    run = new_run(STACK, sharding="full").train("--stop-at", 2, nproc=3, status=75)
    for folder in run.checkpoints():  # the first was written in the background
        manifest = json.loads((folder / "manifest.json").read_text())
        assert manifest["features"] == ["parts"]
        sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
        assert min(sizes[f"part-0000{n}.safetensors"] for n in range(3)) > 100 * sizes["model.safetensors"]
    run.train("--stop-at", 3, nproc=2, status=75)
    assert samestep.load_weights(run.out)["blocks.1.up.weight"].shape == (725, 725)
    (part := run.checkpoints()[-1] / "part-00001.safetensors").write_bytes(part.read_bytes()[:-1] + b"!")
    run.start("sharding=none").expect(0, "part-00001.safetensors does not match", "Resuming from step 2")
    assert_same_bits(run, unbroken(STACK))

    said = Command(["eval", run.out, "--nproc", 2, "sharding=full"], tmp_path).expect(0).output
    assert json.loads(said[said.index("{") :])["loss"] == run.metrics("val")[-1]["loss"]


@pytest.mark.slow
def test_a_frozen_base_is_filled_again_and_checked(new_run, unbroken, tmp_path):
    settings = {"options": {"frozen": 1}, "checkpoint": {"weights": "trainable"}}
    run = new_run(STACK, sharding="full", **settings).train("--stop-at", 2, nproc=2, status=75)
    run.start("seed=1", "--accept-changes").expect_error(2, "another one", "blocks.0.")
    assert_same_bits(run.train(nproc=2), unbroken(STACK, **settings))

    Command(["predict", run.out, "--weights", "ema", "--out", tmp_path / "answers.json"], tmp_path).expect(0)
    answers = torch.tensor([line["prediction"] for line in json.loads((tmp_path / "answers.json").read_text())])
    loss = (answers - torch.stack(on_meta.points(8))).square().mean()
    assert loss.item() == pytest.approx(run.metrics("val")[-1]["loss"], rel=1e-4)


def start(job, out=None, **settings):
    samestep.Trainer(job, {"workers": 0, "batch_size": 4, **settings}, out=out).evaluate()
    return job.task


def test_each_block_gets_its_own_numbers_and_an_outer_module_may_change_them():
    task = start(on_meta.build())
    first, second = task.blocks
    bound = 725**-0.5  # of a linear layer's uniform weights
    assert not torch.equal(first.up.weight, second.up.weight)
    for block in task.blocks:
        assert block.up.weight.abs().max().item() == pytest.approx(bound, rel=1e-3)
        assert block.down.weight.abs().max().item() == pytest.approx(bound / 10, rel=1e-3)
        assert torch.equal(block.table, torch.linspace(1, 2, 725)) and block.norm.running_var.eq(1).all()
    assert torch.equal(start(on_meta.build(), sharding_units=["first"]).first.weight, task.first.weight)
    assert not torch.equal(start(on_meta.build(), seed=1).first.weight, task.first.weight)


def test_what_nothing_fills_is_refused_by_name():
    with torch.device("meta"):
        task = on_meta.Stack(4, 1)
        task.first.register_buffer("order", torch.arange(3))
        task.mask = torch.ones(2, dtype=torch.bool)
    with pytest.raises(samestep.InputError, match=r"(?s)gain, mask, first.order, blocks.0.table.*fill="):
        start(samestep.Job(task, val=on_meta.points(4)))


def test_what_initialize_and_init_from_load_is_kept_and_real_tensors_stay(tmp_path):
    torch.manual_seed(0)
    source, job = on_meta.Stack(200, 2), on_meta.build(200)
    job.task.first = nn.Linear(3, 200)
    first = job.task.first.weight.clone()
    torch.save({"blocks.1.up.weight": source.blocks[1].up.weight.T}, tmp_path / "turned.pt")

    def initialize():
        job.task.blocks[0].load_state_dict(source.blocks[0].state_dict())
        nn.init.zeros_(job.task.blocks[0].up.weight[0])

    turn = {"adapt_weights": lambda weights: {key: value.T for key, value in weights.items()}}
    task = start(
        samestep.Job(job.task, val=job.val, fill=job.fill, initialize=initialize, **turn),
        init_from=tmp_path / "turned.pt",
    )
    source.blocks[0].up.weight.data[0] = 0
    torch.testing.assert_close(task.blocks[0].state_dict(), source.blocks[0].state_dict(), rtol=0, atol=0)
    assert torch.equal(task.blocks[1].up.weight, source.blocks[1].up.weight) and torch.equal(task.first.weight, first)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 300, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=500, tie_word_embeddings=True, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"), max_shard_size="200KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    return folder, LlamaForCausalLM.from_pretrained(folder)(on_meta.TOKENS).logits


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_llama_from_sharded_safetensors_has_the_logits_of_from_pretrained(nproc, llama, new_run, tmp_path):
    folder, logits = llama
    config = {"recipe": f"{TASKS / 'on_meta.py'}:llama", "options": {"folder": str(folder)}, "steps": 1, "workers": 0}
    config |= {
        "batch_size": 8,
        "optimizer": {"lr": 0},
        "init_from": {"path": str(folder), "into": "net", "strict": True},
    }
    new_run(config, sharding="full", sharding_units=["net.model.layers"]).train(nproc=nproc)
    torch.testing.assert_close(torch.load(tmp_path / "logits-1-0.pt"), logits, rtol=0, atol=1e-6)


def test_lora_on_a_base_on_the_meta_device_starts_as_that_base(llama, tmp_path, monkeypatch):
    import peft

    monkeypatch.chdir(tmp_path)
    folder, logits = llama
    job = on_meta.llama(folder)
    job.task.net = peft.get_peft_model(job.task.net, peft.LoraConfig(target_modules=["q_proj"]))

    def adapt(weights):
        return {key.replace("q_proj.", "q_proj.base_layer."): value for key, value in weights.items()}

    task = start(
        samestep.Job(job.task, val=job.val, adapt_weights=adapt),
        init_from={"path": folder, "into": "net.base_model.model"},
    )
    assert torch.equal(task.net(on_meta.TOKENS).logits, logits)
    assert all(p.any() == ("lora_A" in name) for name, p in task.named_parameters() if "lora" in name)


@pytest.mark.slow
def test_four_processes_each_hold_under_half_of_a_model_of_800_mb(new_run, tmp_path):
    options = {"width": 2048, "depth": 24}
    size = sum(parameter.nbytes for parameter in on_meta.build(**options).task.parameters())
    config = STACK | {"recipe": f"{TASKS / 'on_meta.py'}:measured", "options": options, "ema": None, "eval": {}}
    run = new_run(config, sharding="full", bitwise=False, steps=3)
    for arguments, status in ((["--stop-at", 2], 75), ([], 0)):
        run.train(*arguments, nproc=4, status=status)
        added = [int((tmp_path / f"memory-{rank}").read_text()) for rank in range(4)]
        print(f"Of {size / 1e6:.0f} MB, each process added {[round(own / 1e6) for own in added]}")
        assert max(added) <= size / 2 and size > 800e6
