"""Starts a spot training job with the image from the Dockerfile beside this file. Never run on AWS.

Usage: python launch.py JOB_NAME IMAGE_URI ROLE_ARN s3://bucket/prefix, where the prefix holds train/ and val/.
It needs boto3: pip install ".[sagemaker]".
"""

import sys

METRICS = {
    "train:loss": r"train step \d+/\d+  loss=(\S+)",
    "val:loss": r"val loss +(\S+)",
    "val:top1": r"val top1 +(\S+)",
}


def request(name: str, image: str, role: str, prefix: str) -> dict:
    def channel(folder: str) -> dict:
        source = {"S3DataType": "S3Prefix", "S3Uri": f"{prefix}/{folder}/", "S3DataDistributionType": "FullyReplicated"}
        return {"ChannelName": folder, "DataSource": {"S3DataSource": source}}

    return {
        "TrainingJobName": name,
        "RoleArn": role,
        "AlgorithmSpecification": {
            "TrainingImage": image,
            "TrainingInputMode": "File",
            "MetricDefinitions": [{"Name": metric, "Regex": pattern} for metric, pattern in METRICS.items()],
        },
        "HyperParameters": {"source": "classification", "epochs": "10", "checkpoint.every": "5 minutes"},
        "InputDataConfig": [channel("train"), channel("val")],
        "OutputDataConfig": {"S3OutputPath": f"{prefix}/output"},
        "CheckpointConfig": {"S3Uri": f"{prefix}/checkpoints/{name}"},
        "ResourceConfig": {"InstanceType": "ml.g5.xlarge", "InstanceCount": 2, "VolumeSizeInGB": 50},
        "EnableManagedSpotTraining": True,
        "StoppingCondition": {"MaxRuntimeInSeconds": 4 * 3600, "MaxWaitTimeInSeconds": 8 * 3600},
    }


if __name__ == "__main__":
    import boto3

    boto3.client("sagemaker").create_training_job(**request(*sys.argv[1:]))
