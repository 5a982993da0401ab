# Never built, and never run on AWS. Build from the repository's root:
#   docker build -f examples/sagemaker/Dockerfile -t samestep .
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /opt/samestep/
COPY src /opt/samestep/src
RUN pip install --no-cache-dir /opt/samestep

# SageMaker runs the image with the one argument `train`. As its first process, samestep gets the stop signal.
ENTRYPOINT ["samestep"]
