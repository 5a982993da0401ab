"""From a trained classifier to its predictions, and to the same logits without samestep."""

import io
import runpy

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from torchvision import models

import samestep
from harness import real_data
from samestep.recipes.classification import serving
from samestep.recipes.classification.recipe import build
from samestep.recipes.common.images import open_rgb
from samestep.runs.export_formats import as_pth, save_onnx
from samestep.serving import SavedModel


def saved(name, size=64, **options):
    """With statistics that keep the signal alive, so that the logits depend on the image."""
    torch.manual_seed(0)
    job = build(real_data("photos"), model=name, pretrained=False, image_size=size, **options)
    for module in job.task.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        job.task.train()(torch.stack([job.val[index][0] for index in range(0, 300, 100)]))
    return job, SavedModel({}, dict(job.metadata), job.task.eval().state_dict(), torch.device("cpu"))


def written(exports, folder):
    for name, content in exports.folder().items():
        (folder / name).write_bytes(content)
    return folder


def first_photo():
    return min((real_data("photos") / "val/daisy").iterdir())


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("resnet", models.resnet18),
        ("densenet", models.densenet121),
        ("mobilenetv2", models.mobilenet_v2),
        ("mnasnet", models.mnasnet1_0),
    ],
)
def test_plain_torchvision_takes_the_weights_and_the_folder(name, stock, tmp_path):
    job, model = saved(name)
    exports, image = serving.exports(model), job.val[0][0][None]
    plain = stock(num_classes=5).eval()
    plain.load_state_dict(torch.load(io.BytesIO(as_pth(exports.state_dict)), weights_only=True))
    torch.testing.assert_close(plain(job.task.normalize(image)), job.task(image))

    net, prepare, classes = runpy.run_path(written(exports, tmp_path) / "load.py")["load"]()
    assert classes == job.metadata["classes"] and "import samestep" not in (tmp_path / "load.py").read_text()
    torch.testing.assert_close(net(job.task.normalize(image)), job.task(image))
    torch.testing.assert_close(prepare(first_photo()), job.task.normalize(image)[0], rtol=0, atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet", *(pytest.param(name, marks=pytest.mark.slow) for name in ("densenet", "mobilenetv2", "mnasnet"))]
)
def test_onnxruntime_gives_a_torchvision_networks_logits(name, tmp_path):
    job, model = saved(name)
    images = torch.stack([job.val[index][0] for index in (0, 150, 299)])
    save_onnx(serving.exports(model).traceable(), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (images, images[:1]):
        (logits,) = session.run(["logits"], {"images": job.task.normalize(batch).numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), job.task(batch), rtol=1e-3, atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize(("name", "size", "share"), [("timm/test_resnet.r160_in1k", 60, 0.95), ("test_vit", 48, 0.7)])
def test_timm_loads_the_folder_by_itself(name, size, share, tmp_path):
    job, model = saved(name, size, center_crop=share)
    image = job.val[0][0][None]
    net = timm.create_model(f"local-dir:{written(serving.exports(model), tmp_path)}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    assert net.pretrained_cfg["label_names"] == job.metadata["classes"]
    photo = open_rgb(first_photo(), at_least=job.metadata["preprocessing"]["resize"])
    torch.testing.assert_close(prepare(photo), job.task.normalize(image)[0], rtol=0, atol=0.04)
    for loaded in (net, runpy.run_path(tmp_path / "load.py")["load"]()[0]):
        torch.testing.assert_close(loaded(job.task.normalize(image)), job.task(image))
    with pytest.raises(samestep.InputError, match="keys=sagemaker is for resnet"):
        serving.exports(model, keys="sagemaker")


def test_the_folder_reads_a_16_bit_image_as_predict_does(tmp_path):
    job, model = saved("timm/test_resnet.r160_in1k", 32, center_crop=1)
    prepare = runpy.run_path(written(serving.exports(model), tmp_path) / "load.py")["load"]()[1]
    Image.fromarray(np.arange(0, 2**16, 64, np.uint16).reshape(32, 32)).save(file := tmp_path / "deep.png")
    ours = job.task.normalize(torch.from_numpy(serving.predictor(model).read(file))[None])[0]
    torch.testing.assert_close(prepare(file), ours)


def test_the_sagemaker_scripts_network_takes_its_own_keys():
    job, model = saved("mobilenetv2")
    theirs = models.mobilenet_v2()
    theirs.classifier = torch.nn.Linear(1280, 5)
    theirs.load_state_dict(serving.exports(model, keys="sagemaker").state_dict)
    assert torch.equal(theirs.classifier.weight, job.task.head.weight)
    with pytest.raises(samestep.InputError, match="for the formats safetensors and pth"):
        serving.exports(model, keys="sagemaker").folder()
