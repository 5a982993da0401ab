# MLPerf HPC 3.0.0's reference convergence point at batch 128: IoU 0.82 in 6 to 8 epochs. Needs options.data.
recipe: climate
options:
  mlperf: {division: closed}
seed: 333
epochs: 30
batch_size: 128
micro_batch_size: 1
precision: auto
cudnn_benchmark: true
optimizer: {name: lamb, lr: 0.00155, betas: [0.9, 0.999], eps: 1e-6, weight_decay: 0.01}
schedule: {name: cosine, convention: mlperf, period: 9000 steps, min_lr: 0}
eval: {every: 1 epoch, monitor: iou, mode: max, target: 0.82, batch_size: 1}
