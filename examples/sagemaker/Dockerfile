# Never built, and never run on AWS. Build from the repository's root:
#   docker build -f examples/sagemaker/Dockerfile -t samestep .
FROM python:3.11-slim
# PyPI's builds of these releases use CUDA 12.8, which runs on drivers from 525. Newer ones use CUDA 13, which needs 580.
ARG TORCH="torch==2.9.1 torchvision==0.24.1"
RUN pip install --no-cache-dir $TORCH
COPY pyproject.toml README.md LICENSE /opt/samestep/
COPY src /opt/samestep/src
RUN pip install --no-cache-dir /opt/samestep

# SageMaker runs the image with the one argument `train`. As its first process, samestep gets the stop signal.
ENTRYPOINT ["samestep"]
