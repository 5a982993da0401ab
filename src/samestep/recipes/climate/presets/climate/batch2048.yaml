# MLPerf HPC 3.0.0's reference convergence point at batch 2048: IoU 0.82 in 22 to 26 epochs. Needs options.data.
recipe: climate
options:
  mlperf: {division: closed}
seed: 333
epochs: 30
batch_size: 2048
micro_batch_size: 1
precision: auto
cudnn_benchmark: true
optimizer: {name: lamb, lr: 0.0055, betas: [0.9, 0.999], eps: 1e-6, weight_decay: 0.01}
schedule: {name: multistep, convention: mlperf, warmup: 400 steps, milestones: [800], gamma: 0.1}
eval: {every: 1 epoch, monitor: iou, mode: max, target: 0.82, batch_size: 1}
