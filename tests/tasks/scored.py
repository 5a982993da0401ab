"""Every kind of evaluation result, over data whose right answers a test can work out."""

import warnings

import torch
import torchmetrics
from torchmetrics import classification

import samestep

warnings.filterwarnings("ignore", "No positive samples")  # a batch need not hold every class


def data(length):
    generator = torch.Generator().manual_seed(length)
    scores, labels = (
        torch.rand(length, 3, generator=generator).softmax(1),
        torch.randint(3, (length,), generator=generator),
    )
    return torch.utils.data.TensorDataset(scores, labels, torch.arange(length))


def metrics():
    group = torchmetrics.MetricCollection(
        {"f1": classification.MulticlassF1Score(3), "recall": classification.MulticlassRecall(3)}
    )
    return group, classification.MulticlassAUROC(3), torchmetrics.PearsonCorrCoef()


class Scored(samestep.Task):
    def __init__(self):
        super().__init__()
        self.group, self.auroc, self.pearson = metrics()

    def evaluate(self, batch):
        scores, labels, indices = batch
        self.group.update(scores, labels)
        self.auroc(scores, labels)
        self.pearson.update(scores[:, 0], indices.float())
        return {
            "accuracy": scores.argmax(1) == labels,
            "batch_mean": indices.double().mean(),
            "weighted": samestep.Mean(scores[:, 0] * labels / labels, labels),
            "matrix": samestep.Sum((3 * labels + scores.argmax(1)).bincount(minlength=9).view(3, 3)),
            "indices": samestep.Collect(indices),
            "names": samestep.Collect([f"sample {index}" for index in indices]),
            "group": self.group,
            "auroc": self.auroc,
        }

    def summarize(self, totals):
        indices, names, matrix = totals.pop("indices"), totals.pop("names"), totals.pop("matrix")
        in_order = indices.equal(torch.arange(len(indices))) and names == [f"sample {n}" for n in range(len(names))]
        return {
            **totals,
            "right": matrix.trace(),
            "collected": len(names),
            "in_order": in_order,
            "pearson": self.pearson.compute(),
        }


def build():
    return samestep.Job(Scored(), val={"large": data(101), "tiny": data(2)})
