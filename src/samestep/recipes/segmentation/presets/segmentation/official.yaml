# The paper's Auto-DeepLab S on Cityscapes: its network, length, rate, crops and scheduled drop path.
# The batch size, weight decay and drop-path rate are this project's choices.
recipe: segmentation
options:
  variant: official
  size: S
  drop_path_keep: 0.9
  criterion: cross_entropy
  crop_size: 769
  scale_range: [0.5, 2]
  eval_scales: [1]
  eval_flip: false
steps: 1500000
batch_size: 8
micro_batch_size: 8
precision: auto
cudnn_benchmark: true
optimizer: {name: sgd, lr: 0.05, momentum: 0.9, weight_decay: 4e-5}
schedule: {name: polynomial, power: 0.9}
eval: {every: 20000 steps, monitor: miou, mode: max, batch_size: 2}
log: {every: 50 steps}
