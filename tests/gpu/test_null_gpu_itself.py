"""The null GPU must catch what a GPU would, or the other tests would pass on it for nothing."""

import multiprocessing

import pytest
import torch

from gpu import null_gpu
from gpu.null_gpu.counting import Counts, counting
from harness import Command

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not null_gpu.IS_ACTIVE, reason="this is a real GPU")]


def test_it_does_not_pass_for_a_gpu():
    assert "no real device" in torch.cuda.get_device_name()


def test_a_network_has_the_gradients_of_the_cpu():
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Linear(2, 2))
    images = torch.randn(5, 3, 4, 4)
    expected = torch.autograd.grad(net(images).sin().sum(), list(net.parameters()))
    found = torch.autograd.grad(net.cuda()(images.cuda()).sin().sum(), list(net.parameters()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("operator", [torch.add, torch.conv2d], ids=["host code", "in place of cuDNN"])
def test_devices_cannot_be_mixed(operator):
    with pytest.raises(RuntimeError, match="on the same device"):
        operator(torch.ones(1, 1, 2, 2, device="cuda"), torch.ones(1, 1, 2, 2))


def test_draws_follow_the_generator_of_the_device():
    def draw_twice(seed):
        torch.cuda.manual_seed(seed)
        return [torch.rand(4, device="cuda").tolist() for _ in range(2)]

    on_cpu = torch.get_rng_state()
    first, second = draw_twice(1)
    assert first != second and draw_twice(1) == [first, second] != draw_twice(2)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_launches_copies_and_waits_are_counted():
    with counting() as counts:
        numbers = torch.arange(3.0).pin_memory().cuda(non_blocking=True)
        assert (numbers + 1).sum().item() == 6
    (place,) = counts.waits_at
    assert counts == Counts(launches=2, host_waits=1, copies_to_device=1, copies_to_host=1, waits_at=[place])
    assert f"{__file__}:" in place


def test_a_forked_process_cannot_use_cuda():
    def wait(stream):
        with pytest.raises(RuntimeError, match="initialization error"):
            stream.synchronize()

    child = multiprocessing.get_context("fork").Process(target=wait, args=(torch.cuda.Stream(),))
    child.start()
    child.join()
    assert child.exitcode == 0


def run_script(text, folder, env=None):
    (folder / "script.py").write_text(text)
    return Command([], folder, env, script=folder / "script.py")


def test_a_device_side_assert_spoils_all_that_follows(tmp_path):
    script = """
import torch
from gpu.null_gpu import library

numbers = torch.ones(2, device="cuda")
library.fail_a_device_side_assert()
numbers.sum()
"""
    run_script(script, tmp_path).expect(1, "device-side assert triggered")


def test_without_values_a_large_network_is_counted(tmp_path):
    script = """
import torch
from gpu.null_gpu.counting import counting

layer = torch.nn.Conv2d(2048, 2048, 3, bias=False, device="cuda")
with counting() as counts:
    features = layer(torch.empty(8, 2048, 128, 128, device="cuda"))
    features.backward(torch.empty_like(features))
print(features.shape, counts)
"""
    command = run_script(script, tmp_path, {"NULL_GPU_VALUES": 0})
    command.expect(0, "[8, 2048, 126, 126]", "launches=2, host_waits=0")
