import pytest
import torch
import torch.nn.functional as F
from torchmetrics.functional.classification import multiclass_f1_score

from samestep.recipes.segmentation import losses


def ohem(logits, labels, min_kept, threshold=0.7):
    each = losses.pixel_losses(logits, labels)
    return losses.mean_over(each, losses.hard_pixels(each, labels, threshold, min_kept))


def example(confidence, seed=0):
    torch.manual_seed(seed)
    labels = torch.randint(5, (2, 12, 15))
    logits = torch.randn(2, 5, 12, 15, dtype=torch.float64) + confidence * F.one_hot(labels, 5).movedim(-1, 1)
    return logits.requires_grad_(), labels.masked_fill(torch.rand(labels.shape) < 0.2, 255)


@pytest.mark.parametrize(("min_kept", "expected"), [(1, 1.406705), (2, 1.012185), (3, 0.785479), (4, 0.785479)])
def test_ohem_vector(min_kept, expected):
    p = torch.tensor([0.1, 0.6, 0.8, 0.9, 0.5])
    logits, labels = torch.stack([1 - p, p]).log().view(1, 2, 1, 5), torch.tensor([[[1, 1, 1, 1, 255]]])
    assert ohem(logits, labels, min_kept) == pytest.approx(expected, abs=1e-6)
    assert labels.flatten().tolist() == [1, 1, 1, 1, 255]


@pytest.mark.parametrize("confidence", [0, 4, 8])
@pytest.mark.parametrize("min_kept", [0, 22, 300, 360])
def test_ohem_equals_sorting_in_value_and_gradient(confidence, min_kept):
    logits, labels = example(confidence)
    valid = labels != 255
    p = logits.detach().softmax(1).gather(1, (labels * valid)[:, None])[:, 0].masked_fill(~valid, 1)
    limit = max(0.7, p.flatten().sort().values[min(min_kept, 359)])
    expected = F.cross_entropy(logits, labels.masked_fill(p > limit, 255), ignore_index=255)
    found = ohem(logits, labels, min_kept)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))


def test_ohem_keeps_ties_and_does_not_hide_a_nan():
    each, labels = torch.tensor([[[0.1, 0.1, 0.1, 0.01]]]), torch.zeros(1, 1, 4, dtype=torch.long)
    assert losses.hard_pixels(each, labels, 0.7, 0).flatten().tolist() == [True, True, True, False]
    assert ohem(torch.full((1, 2, 1, 4), torch.nan), labels, 1).isnan()


@pytest.mark.parametrize("criterion", ["ohem", "cross_entropy"])
def test_without_a_labelled_pixel_loss_and_gradient_are_zero(folders, tiny_job, criterion):
    job = tiny_job(folders, criterion=criterion, class_balance=0.5, dice_weight=1)
    batch = job.collate([job.train[0], job.train[1]])
    batch["label"].fill_(255)
    loss = job.task.loss(batch)["loss"]
    loss.backward()
    assert loss == 0 and not any(p.grad.any() for p in job.task.parameters() if p.grad is not None)


def test_the_task_takes_ohems_count_from_the_real_batch(folders, tiny_job):
    job = tiny_job(folders, ohem_threshold=0.0, dropout=(0, 0))
    batch = job.collate([job.train[n] for n in range(3)])
    logits = job.task.net(job.task.normalize(batch["image"], batch["extent"]))
    each = F.cross_entropy(logits, batch["label"].long(), ignore_index=255, reduction="none")
    torch.testing.assert_close(job.task.loss(batch)["loss"], each.flatten().topk(3 * 33 * 33 // 16 + 1).values.mean())


@pytest.mark.parametrize(("crop", "stride"), [(33, 2), (33, 4), (33, 3), ((32, 33), 2)])
@pytest.mark.parametrize("network", [{}, {"backbone": "timm/test_resnet", "pretrained": False}])
def test_a_strided_loss_is_that_of_those_pixels(folders, tiny_job, network, crop, stride):
    job = tiny_job(folders, criterion="cross_entropy", dropout=(0, 0), crop_size=crop, loss_stride=stride, **network)
    batch = job.collate([job.train[0], job.train[1]])
    logits, labels = job.task.net(job.task.normalize(batch["image"], batch["extent"])), batch["label"].long()
    logits, labels = (each[..., ::stride, ::stride] for each in (logits, labels))
    torch.testing.assert_close(job.task.loss(batch)["loss"], F.cross_entropy(logits, labels, ignore_index=255))


@pytest.mark.parametrize("balance", [0, 0.5, 1])
def test_cross_entropy_equals_pytorchs_with_class_weights(folders, tiny_job, balance):
    job = tiny_job(folders, criterion="cross_entropy", class_balance=balance, dropout=(0, 0), crop_size=64)
    batch = job.collate([job.train[0], job.train[1]])
    logits, labels = job.task.net(job.task.normalize(batch["image"], batch["extent"])), batch["label"].long()
    counts = torch.tensor([(labels == label).sum() for label in range(3)])
    result = job.task.loss(batch)
    torch.testing.assert_close(
        result["loss"], F.cross_entropy(logits, labels, counts ** -float(balance), ignore_index=255)
    )
    assert result["weight"] == counts.sum()


def test_dice_of_a_certain_prediction_is_the_f1_score():
    logits, labels = example(2)
    f1 = multiclass_f1_score(logits.argmax(1), labels, 5, ignore_index=255)
    assert losses.dice_loss(logits.detach() * 1e6, labels) == pytest.approx(1 - f1.item(), abs=1e-6)
