"""The work of classification/small as an ordinary DDP script, with stock torchvision transforms.

torchrun --nproc-per-node 2 benchmarks/classification_plain.py RUN/config.yaml OUT
"""

import itertools
import json
import math
import sys
import time
from pathlib import Path

import timm
import torch
import torch.distributed as dist
from ruamel.yaml import YAML
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms


def make_loaders(config: dict) -> tuple[DataLoader, DataLoader]:
    options, size = config["options"], config["options"]["eval_size"]
    finish = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    crop = transforms.RandomResizedCrop(options["image_size"], (options["random_crop"], 1.0))
    center = [transforms.Resize(round(size / options["center_crop"])), transforms.CenterCrop(size)]
    train, val = (
        datasets.ImageFolder(Path(options["data"], split), transforms.Compose(steps + finish))
        for split, steps in (("train", [crop, transforms.RandomHorizontalFlip()]), ("val", center))
    )
    local_batch_size = config["batch_size"] // dist.get_world_size()
    return (
        DataLoader(train, local_batch_size, sampler=DistributedSampler(train), drop_last=True),
        DataLoader(val, config["eval"]["batch_size"], sampler=DistributedSampler(val, shuffle=False)),
    )


def epochs(loader: DataLoader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def main(config: dict, out: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(config["seed"] + dist.get_rank())
    options, steps = config["options"], config["steps"]
    train, val = make_loaders(config)
    name = options["model"].removeprefix("timm/")
    net = timm.create_model(name, pretrained=True, num_classes=len(train.dataset.classes))
    layers = [module for module in net.modules() if list(module.parameters(recurse=False))][:-1]
    frozen = round(options["freeze"] * len(layers))
    for layer in layers[:frozen]:
        layer.requires_grad_(False)
    net.eval()  # batch norm keeps its statistics, and ResNet-18 has no dropout
    model = DistributedDataParallel(net)

    rate, head_scale = config["optimizer"]["lr"], config["optimizer"]["groups"][0]["lr_scale"]
    body = [parameter for layer in layers[frozen:] for parameter in layer.parameters()]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": net.fc.parameters(), "lr": rate * head_scale}], rate)
    warmup = math.ceil(steps / 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: s / warmup if s < warmup else (1 + math.cos(math.pi * (s - warmup) / (steps - warmup))) / 2
    )

    events = []
    for step, (images, labels) in enumerate(itertools.islice(epochs(train), steps), 1):
        optimizer.zero_grad()
        cross_entropy(model(images), labels, label_smoothing=options["label_smoothing"]).backward()
        optimizer.step()
        schedule.step()
        if step % int(config["log"]["every"].split()[0]) == 0:
            events.append({"event": "speed", "step": step, "time": time.time()})

    with torch.no_grad():
        correct = sum((net(images).argmax(1) == labels).sum() for images, labels in val)
    dist.all_reduce(correct)
    if dist.get_rank() == 0:
        events.append({"event": "finish", "top1": int(correct) / len(val.dataset)})
        out.mkdir(parents=True, exist_ok=True)
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, out / "checkpoint.pth")
        (out / "events.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(YAML().load(Path(sys.argv[1])), Path(sys.argv[2]))
