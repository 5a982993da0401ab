# For a few hundred scenes and two CPU cores. So little data needs a shallow network and much augmentation.
#   samestep train forecasting/small options.data=DIR --out runs/small --nproc 2
recipe: forecasting
options:
  network: compact
  width: 96
  fusion_layers: 1
  dropout: 0
  output: bezier
  max_tokens: 32
  min_travel: 2  # most actors are parked, and teach little
  focal_weight: 6
  mirror: 0.5
  reverse: 0.25
  shift: 5
  zoom: 1.25
steps: 2600
batch_size: 32
micro_batch_size: 16
optimizer: {name: adamw, lr: 4e-3, weight_decay: 0.1, betas: [0.95, 0.98], clip_norm: 1}
schedule: {name: cosine, warmup: 5%}
eval: {every: 500 steps, monitor: minfde_k, mode: min, batch_size: 25}
log: {every: 50 steps}
