"""TensorBoard, Weights & Biases and MLflow.

Each is fed by a process of its own, which follows the run folder's logs. A tracker's library can then fail, hang or
draw random numbers without touching the training, and one that was out of reach catches up later.
"""
