"""samestep as the container's own entry point. tests/cluster has the same under the real toolkit."""

import json
import re
import runpy

import pytest
import safetensors
from PIL import Image

from harness import NOISY, ROOT, TASKS, Command, assert_same_bits, free_port
from sagemaker_files import flattened, lay_out
from samestep import InputError
from samestep.launch.sagemaker import SageMaker

BITWISE = {**NOISY, "bitwise": True}
NUMBERED = {"recipe": f"{TASKS / 'numbered.py'}:build", "batch_size": "4", "micro_batch_size": "2"}


def start(root, **env):
    return Command(["train"], root, {"SAGEMAKER_BASE_DIR": root, **env})


def test_a_stop_and_a_restart(tmp_path, unbroken):
    run = lay_out(tmp_path, {**flattened(BITWISE), "nproc": "2", "sagemaker_region": '"nowhere"'})
    start(tmp_path, FAULT="loss:4:0:group-SIGTERM").expect(75)
    assert re.match("Stopped early at step 5.*can be resumed", (tmp_path / "output/failure").read_text())
    assert (tmp_path / "model/model.safetensors").read_bytes() == (
        run.checkpoints()[-1] / "model.safetensors"
    ).read_bytes()

    output = start(tmp_path).expect(0, "Resuming from step 5").output
    assert_same_bits(run, unbroken(BITWISE))
    assert not (tmp_path / "output/failure").exists()
    assert (tmp_path / "model/model.safetensors").read_bytes() == (run.out / "model.safetensors").read_bytes()
    assert (tmp_path / "output/data/metrics.jsonl").read_bytes() == (run.out / "metrics.jsonl").read_bytes()
    patterns = runpy.run_path(ROOT / "examples/sagemaker/launch.py")["METRICS"]
    for split in ("train", "val"):
        assert float(re.findall(patterns[f"{split}:loss"], output)[-1]) == pytest.approx(
            run.metrics(split)[-1]["loss"], rel=1e-4
        )


def test_the_launch_example_is_a_valid_request():
    session, validate = pytest.importorskip("botocore.session"), pytest.importorskip("botocore.validate")
    request = runpy.run_path(ROOT / "examples/sagemaker/launch.py")["request"](
        "job", "image", "arn:aws:iam::0:role/role", "s3://b"
    )
    shape = session.Session().get_service_model("sagemaker").operation_model("CreateTrainingJob").input_shape
    assert not validate.ParamValidator().validate(request, shape).has_errors()


@pytest.mark.parametrize(
    ("changes", "channels", "env", "status", "start_of_failure"),
    [
        ({"bach_size": "3"}, {}, {}, 2, "hyperparameters: bach_size: unknown key"),
        ({"batch_size": "500"}, {}, {}, 2, "batch_size is 500"),
        ({}, {"train": {"TrainingInputMode": "Pipe"}}, {}, 2, "The channel 'train' is in Pipe mode.*File or FastFile"),
        ({}, {}, {"FAULT": "loss:1:0:raise"}, 1, "ZeroDivisionError"),
        ({}, {}, {"FAULT": "loss:1:0:SIGKILL"}, 1, "Rank 0 was killed by SIGKILL"),
    ],
)
def test_the_failure_file_starts_with_the_cause(changes, channels, env, status, start_of_failure, tmp_path):
    lay_out(tmp_path, {**flattened(NOISY), **changes}, channels=channels)
    start(tmp_path, **env).expect(status)
    assert re.match(start_of_failure, (tmp_path / "output/failure").read_text())
    assert not list((tmp_path / "model").iterdir())


def fill(root, **channels):
    for name, numbers in channels.items():
        for number in numbers:
            (root / "input/data" / name / str(number)).touch()


def test_channels_and_hyperparameters_as_text(tmp_path):
    given = {
        "bitwise": "False",
        "optimizer.name": '"sgd"',
        "optimizer.lr": '"1e-2"',
        "ema": "",
        "options.words": '["a b", "c"]',
    }
    run = lay_out(tmp_path, {**NUMBERED, **given}, channels={"train": {}, "valid": {}, "extra": {}})
    fill(tmp_path, train=range(8), valid=[20, 30])
    start(tmp_path).expect(0, "not given the channel 'extra'")
    assert (run.summary()["val"], run.metrics("train")[0]["lr"]) == ({"samples": 2, "total": 50}, 0.01)
    assert safetensors.safe_open(tmp_path / "model/model.safetensors", "pt").metadata()["words"] == '["a b", "c"]'


def test_the_example_scripts_hyperparameters_on_two_hosts(tmp_path):
    given = {"model_name": '"mobilenetv2"', "lr": "0.002", "batch_size": "2", "num_epochs": "2", "backend": "nccl"}
    given |= {"apex": "False", "sync_bn": "false", "p": "5", "log_interval": "1", "num_gpus": "1"}
    given |= {"model_dir": "handed-over", "options.pretrained": "false", "options.image_size": "64"}
    hosts = ("algo-1", "algo-2")
    runs = [lay_out(tmp_path / host, given, hosts, host, {"train": {}, "valid": {}}) for host in hosts]
    for number in range(11):
        image = Image.effect_noise((40, 36), 10 + 70 * (number % 2))
        for host in hosts:
            folder = tmp_path / host / "input/data" / ("train" if number < 8 else "valid") / "ab"[number % 2]
            folder.mkdir(exist_ok=True)
            image.save(folder / f"{number}.png")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first, second = (start(tmp_path / host, **meeting) for host in hosts)
    output = first.expect(0, "in batches of 4", "--print-freq has no effect").output
    second.expect(0)
    train, val = runs[0].metrics("train"), runs[0].metrics("val")
    assert [line["lr"] for line in train] == [0.004] * 4 and val[-1]["samples"] == 3
    assert re.findall(r"valid-acc: (\S+)", output) == [f"{line['top1']:.4f}" for line in val]
    assert re.findall(r"train-loss: (\S+)", output)[1] == f"{(train[2]['loss'] + train[3]['loss']) / 2:.4f}"
    assert (tmp_path / "algo-1/handed-over/best.safetensors").exists()


@pytest.mark.parametrize(
    ("given", "channels", "cause"),
    [({"model_name": "vgg"}, {"train": {}}, "invalid choice: 'vgg'"), ({"epochs": "3"}, {}, "Nothing to train")],
)
def test_without_a_source_the_failure_file_has_the_cause(given, channels, cause, tmp_path):
    lay_out(tmp_path, given, channels=channels)
    start(tmp_path).expect(2)
    assert cause in (tmp_path / "output/failure").read_text()


def test_channels_split_among_hosts(tmp_path):
    hosts, split = ("algo-1", "algo-2"), {"S3DistributionType": "ShardedByS3Key"}
    shares = [{"train": range(6), "val": range(5)}, {"train": range(50, 59), "val": [70]}]
    runs = [lay_out(tmp_path / host, NUMBERED, hosts, host, {"train": split, "val": split}) for host in hosts]
    for host, share in zip(hosts, shares, strict=True):
        fill(tmp_path / host, **share)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first, second = (start(tmp_path / host, **meeting) for host in hosts)
    first.expect(0, "split among the hosts", "shortest share: 3 steps")
    second.expect(0)
    uses = runs[0].weights()["uses"]
    assert (uses[:6].tolist(), uses[50:].sum(), uses.max()) == ([1] * 6, 6, 1)
    assert runs[0].summary()["val"] == {"samples": 6, "total": 80}
    assert not [
        path for folder in ("checkpoints", "model", "output") for path in (tmp_path / "algo-2" / folder).rglob("*.*")
    ]


@pytest.mark.parametrize("arrived", ["events.jsonl", "*/*/model.safetensors"])
def test_an_interruption_during_the_first_upload_starts_the_run_again(arrived, tmp_path, unbroken):
    run = lay_out(tmp_path, {**flattened(BITWISE), "checkpoint.every": "4"})
    start(tmp_path, FAULT="loss:4:0:SIGTERM", FAULT_ONCE=tmp_path / "once").expect(75)
    kept = set(run.out.glob(arrived))
    for path in [path for path in run.out.rglob("*") if path.is_file() and path not in kept]:
        path.unlink()
    start(tmp_path).expect(0, "No checkpoint had been uploaded whole")
    assert_same_bits(run, unbroken(BITWISE))


def test_a_run_at_a_url_is_handed_over_too(tmp_path, unbroken):
    lay_out(tmp_path, flattened(BITWISE))
    Command(["train", "--out", f"local://{tmp_path}/bucket"], tmp_path, {"SAGEMAKER_BASE_DIR": tmp_path}).expect(0)
    weights = (tmp_path / "model/model.safetensors").read_bytes()
    assert weights == (unbroken(BITWISE).out / "model.safetensors").read_bytes()


def test_only_one_instance_group_trains(tmp_path):
    def lay_out_groups(host, second_type, **given):
        lay_out(tmp_path, {**flattened(NOISY), **given}, ("algo-1", "algo-2"), host)
        groups = [("readers", "ml.c5.xlarge", "algo-1"), ("trainers", second_type, "algo-2")]
        listed = [{"instance_group_name": name, "instance_type": kind, "hosts": [own]} for name, kind, own in groups]
        file = tmp_path / "input/config/resourceconfig.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"instance_groups": listed}))
        return SageMaker.detect({"SAGEMAKER_BASE_DIR": str(tmp_path)})

    first = lay_out_groups("algo-2", "ml.p4d.24xlarge").first_rank_info(8)
    assert (first.rank, first.size, first.address) == (0, 8, "algo-2")
    with pytest.raises(InputError, match="instance_group"):
        lay_out_groups("algo-2", "ml.m5.large").hosts()
    lay_out_groups("algo-1", "ml.m5.large", instance_group="trainers")
    start(tmp_path).expect(0, "has nothing to do")
    assert not list((tmp_path / "checkpoints").iterdir())
