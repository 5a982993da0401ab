"""Data sets of a graph, and pictures of its state."""

from pathlib import Path

import pytest
import torch

import samestep
from samestep.recipes.graph.pictures import Image
from samestep.recipes.graph.recipe import build


class Clips:
    def __init__(self, padded: bool = False):
        self.padded = padded

    def __len__(self):
        return 8

    def length(self, index):
        return 1 + index * 3 % 8

    def __getitem__(self, index):
        clip = torch.ones(self.length(index))
        clip = torch.nn.functional.pad(clip, (0, 20 - len(clip))) if self.padded else clip
        return {"wave": clip, "wave_lengths": self.length(index), "x": torch.ones(4), "y": torch.ones(4), "note": None}


@pytest.mark.parametrize(("padded", "trim", "widths"), [(True, True, [4, 8]), (True, False, [20] * 2), (0, 0, [4, 8])])
def test_a_batch_is_sorted_and_each_part_padded_or_trimmed(toy_job, toy_trainer, padded, trim, widths):
    seen = []
    look = {"phases.generator.injectors.look": lambda wave, note: seen.append((wave, note))}
    job = toy_job({"dataset": {"type": Clips, "padded": padded}, "sort_by_length": True, "trim": trim, **look})
    toy_trainer(job, steps=1, batch_size=8, micro_batch_size=4).fit()
    assert [wave.sum(1).tolist() for wave, _ in seen] == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert [wave.shape[1] for wave, _ in seen] == widths and seen[0][1] == [None] * 4


def test_tuples_are_named_by_out(toy_job):
    def pairs():
        return torch.utils.data.TensorDataset(torch.zeros(5, 4), torch.ones(5, 4), torch.arange(5))

    job = toy_job({"dataset": {"type": pairs, "out": ["x", "y"]}})
    assert {name: value.sum() for name, value in job.collate([job.train[0]] * 2).items()} == {"x": 0, "y": 8}
    with pytest.raises(samestep.InputError, match="Name its parts"):
        toy_job({"dataset": pairs})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("a", True, False, 1)]),
        ({"val_dataset": {"data": "b"}}, [("a", True, False, 1), ("b", False, False, 1)]),
        ({"data": None, "dataset.data": "a", "val_dataset": {}}, [("a", True, True, 1), ("a", False, True, 1)]),
        ({"val_dataset": {"crop": 2}}, [("a", True, True, 1), ("a", False, True, 2)]),
        (
            {"val_data": {"one": Path("b"), "two": Path("c")}},
            [("a", True, False, 1), ("b", False, False, 1), ("c", False, False, 1)],
        ),
    ],
)
def test_each_set_is_told_its_folder_and_role(toy_gan, options, expected):
    made = []

    def folder(data: str, training: bool, hold_out: bool, train_data: Path, crop: int):
        made.append((data, training, hold_out, crop))
        assert train_data == Path("a")
        return Clips()

    build(**toy_gan({"data": Path("a"), "dataset": {"type": folder, "crop": 1}, **options}))
    assert made == expected
    with pytest.raises(samestep.InputError, match=r"give options\.data=FOLDER"):
        build(**toy_gan({"dataset": {"type": folder, "crop": 1}}))


def test_two_sets_from_one_folder_must_agree_on_the_cut(toy_gan):
    options = toy_gan({"dataset": {"type": "image_pairs"}, "val_dataset": {"val_share": 0.5}, "data": Path("a")})
    with pytest.raises(samestep.InputError, match=r"val_dataset\.val_share: .* holds out 0\.05 .* takes 0\.5"):
        build(**options)


def test_each_set_keeps_its_own_collate_and_a_bad_first_sample_is_passed_over(toy_job):
    class Listed(Clips):
        def __getitem__(self, index):
            if index == 0:
                raise samestep.SampleError("first.wav", "cut short")
            return super().__getitem__(index)

        def collate(self, samples):
            return {name: [sample[name] for sample in samples] for name in samples[0]}

    job = toy_job({"val_dataset": Listed})
    assert isinstance(job.collate([job.val[1]])["x"], list) and torch.is_tensor(job.collate([job.train[1]])["x"])


def test_pictures_undo_scaling_and_pick_frames_and_channels():
    clips = torch.rand(2, 5, 4, 3, 3)
    expected = clips[:, [0, 4], :3].flatten(0, 1)
    torch.testing.assert_close(Image((-1, 1), frames=[0, 4])(clips * 2 - 1), expected)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    torch.testing.assert_close(Image("imagenet")((expected - mean) / std), expected)
    assert Image("auto")(torch.tensor([[[3, 7, 5]]])).tolist() == [[[[0, 1, 0.5]]]]
