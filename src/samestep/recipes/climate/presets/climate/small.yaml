# A narrow DeepCAM for two CPU cores. For options.data, write a set with: samestep climate synthesize DIR
recipe: climate
options:
  width: 0.125
  middle_blocks: 2
  mlperf: {division: open}
seed: 333
epochs: 20
batch_size: 8
micro_batch_size: 4
workers: 0
optimizer: {name: lamb, lr: 0.04, betas: [0.8, 0.99], eps: 1e-6, weight_decay: 0.01}
# The running statistics trail the weights, so the score rises only once the rate has fallen.
schedule: {name: cosine, convention: mlperf, warmup: 8 steps, period: 56 steps, min_lr: 0.001}
eval: {every: 1 epoch, monitor: iou, mode: max, target: 0.82}
log: {every: 16 steps}
