import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.transforms.functional import normalize, to_tensor

import samestep
from samestep.recipes.segmentation import scoring
from samestep.recipes.segmentation.overlays import overlay


def test_scores_match_torchmetrics_and_leave_out_an_absent_class():
    torch.manual_seed(0)
    labels = torch.tensor([0, 1, 2, 255])[torch.randint(4, (3, 20, 20))]
    predicted = torch.where(torch.rand(3, 20, 20) < 0.6, labels % 255, torch.randint(4, (3, 20, 20)))
    found = scoring.scores(scoring.confusion_matrix(predicted, labels, 5), "abcde")
    each = MulticlassJaccardIndex(5, average="none", ignore_index=255)(predicted, labels)
    assert found["miou"] == pytest.approx(MulticlassJaccardIndex(5, ignore_index=255)(predicted, labels).item())
    assert [found[f"iou/{name}"] for name in "abcd"] == pytest.approx(each[:4].tolist())
    assert found["iou/d"] == 0 and "iou/e" not in found  # d is predicted but never true


@pytest.mark.parametrize("flip", [True, False])
def test_evaluation_of_mixed_sizes_matches_a_plain_reading(folders, scenes, tiny_job, tmp_path, flip):
    scenes.pair(folders / "val/wide.png", folders / "valannot/wide.png", (0, 1, 2, 255), size=(31, 70))
    scales = (0.5, 1, 1.25)
    job = tiny_job(folders, eval_scales=scales, eval_flip=flip, train_split=None)
    job.task.net.decoder.head.classify.bias.data.zero_()
    found = samestep.Trainer(job, {"eval": {"batch_size": 2}, "workers": 0}, out=tmp_path / "run").evaluate()

    net, metric, pixel_losses = job.task.net.eval(), MulticlassJaccardIndex(3, ignore_index=255), []
    for file in sorted((folders / "val").iterdir()):
        x = normalize(to_tensor(Image.open(file)), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))[None]
        labels = torch.tensor(np.array(Image.open(folders / "valannot" / file.name))).long()[None]
        passes = []
        for scale in scales:
            scaled = F.interpolate(x, [int(n * scale) for n in x.shape[2:]], mode="bilinear", align_corners=True)
            for logits in [net(scaled), net(scaled.flip(3)).flip(3)][: 1 + flip]:
                passes.append(F.interpolate(logits, x.shape[2:], mode="bilinear", align_corners=True).softmax(1))
        mean = torch.stack(passes).mean(0).detach()
        metric.update(mean.argmax(1), labels)
        pixel_losses.append(F.nll_loss(mean.log(), labels, ignore_index=255, reduction="none")[labels != 255])
    assert found["samples"] == 4
    assert found["miou"] == pytest.approx(metric.compute().item(), abs=1e-3)
    assert found["loss"] == pytest.approx(torch.cat(pixel_losses).mean().item(), abs=1e-5)
    predicted = job.task.predict(job.collate([job.val[2], job.val[3]]))
    assert predicted[0].shape == (40, 48) and (predicted[1] == mean.argmax(1)[0]).float().mean() > 0.999


def test_an_overlay_shows_image_prediction_and_truth():
    image, labels = torch.full((3, 4, 19), 100, dtype=torch.uint8), torch.arange(19).expand(4, 19)
    plain, predicted, truth = overlay(image, labels.flip(1), labels).split(19, dim=2)
    assert torch.equal(plain, image) and torch.equal(predicted, truth.flip(2))
    assert len(truth[:, 0].T.unique(dim=0)) == 19
