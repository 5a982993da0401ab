# Auto-DeepLab M on Cityscapes, as upstream's distributed script means to train it: 2 crops on each of 8 GPUs.
recipe: segmentation
options:
  variant: upstream
  size: M
  criterion: ohem
  crop_size: 769
  scale_range: [0.5, 2]
  eval_scales: [1]
steps: 41000
batch_size: 16
micro_batch_size: 2
precision: auto
cudnn_benchmark: true
shared_batch_norm: {group_size: all}
optimizer: {name: sgd, lr: 0.03, momentum: 0.9, weight_decay: 5e-4}
schedule: {name: polynomial, power: 0.9, warmup: 1000 steps, warmup_shape: exponential, warmup_start_lr: 5e-6}
eval: {every: 2000 steps, monitor: miou, mode: max, batch_size: 2}
log: {every: 50 steps}
