"""A process that goes wrong in silence is caught at the next save, and a debugger works in a rank."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import TASKS, assert_same_bits
from samestep.parallel.replicas import hash_tensors
from with_input import typed_into

TROUBLED = {"recipe": f"{TASKS / 'troubled.py'}:build", "options": {"late": 2}, "steps": 12, "bitwise": True}
TROUBLED |= {"batch_size": 12, "micro_batch_size": 4, "workers": 0, "checkpoint": {"every": 4}, "log": {"every": 2}}


def test_one_flipped_bit_is_caught_and_the_run_goes_on_to_the_same_bits(new_run, unbroken):
    run = new_run(TROUBLED)
    told = (
        "By step 8 the replicas have drifted apart: 'net.3.weight' differs on rank 1 from the other ranks', in 1 of 32"
    )
    run.start(nproc=3, env={"TROUBLE": "bit"}).expect_error(1, told)
    assert run.saved_steps() == [4] and run.summary()["status"] == "failed"
    assert not (run.out / "model.safetensors").exists()
    run.start(nproc=2, env={"TROUBLE": "bit"}).expect_error(1, "differs between rank 0 and rank 1")
    assert_same_bits(run.train(nproc=2), unbroken(TROUBLED))


@pytest.mark.slow
def test_it_can_be_turned_off_and_full_sharding_says_once_that_it_has_no_replicas(new_run):
    new_run(TROUBLED, "off").train("checkpoint.compare_replicas=false", nproc=2, env={"TROUBLE": "bit"})
    assert new_run(TROUBLED, sharding="full").start(nproc=2).expect(0).output.count("no replicas") == 1


@given(st.integers(1, 3000), st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.uint8]), st.data())
def test_any_bit_a_swap_and_every_sign_change_the_hash(length, dtype, data):
    tensor = (torch.rand(length + 1, generator=torch.Generator().manual_seed(length)) * 100 + 1).to(dtype)[1:]
    flipped, swapped = tensor.clone(), tensor.clone()
    flipped.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    places = [data.draw(st.integers(0, length - 1)) for _ in range(2)]
    swapped[places] = tensor[places[::-1]]
    own, copy, *others = hash_tensors([tensor, tensor.clone(), flipped, -tensor, swapped])
    assert own == copy and own not in others[:2] and (own == others[2]) == torch.equal(tensor, swapped)


def test_the_hash_is_of_values_and_not_of_their_layout():
    weight = torch.randn(8, 4, 3, 3)
    odd = [torch.tensor(1), torch.empty(0), torch.eye(3).to_sparse(), torch.ones(9).bool(), weight.cfloat().conj()]
    assert len(set(hash_tensors([weight, weight.to(memory_format=torch.channels_last), *odd]))) == 1 + len(odd)


def test_ranks_take_turns_at_a_breakpoint_and_the_watchdog_waits(new_run, tmp_path):
    run = new_run(TROUBLED, steps=2, batch_size=8, timeout=3)
    typed = "import time; time.sleep(4)\nn\np 'first', len(batch)\nc\np 'second', len(batch)\nc\n"
    command = typed_into(
        ["train", run.config, "--out", run.out, "--nproc", 2], typed, tmp_path, {"TROUBLE": "breakpoint"}
    )
    command.expect(0, "('first', 4)", "('second', 4)", "(Pdb, rank 0)", "(Pdb, rank 1)", "imitate()")


@pytest.mark.slow
def test_sharding_groups_compare_their_shards(new_run):
    run = new_run(TROUBLED, sharding="full", sharding_group=2)
    run.start(nproc=4, env={"TROUBLE": "bit"}).expect_error(
        1, "By step 8", "differs between rank 1 and rank 3, in 1 of 16"
    )
    assert "no replicas" not in run.start(nproc=4).expect(0).output
