# SIMPL's published settings, for Argoverse 1 or 2: 4 GPUs × 16 scenes, 50 epochs.
#   samestep train forecasting options.data=DIR --out runs/simpl --nproc 4
recipe: forecasting
options:
  mirror: 0.3
seed: 42
epochs: 50
batch_size: 64
micro_batch_size: 16
precision: auto
optimizer: {name: adam, lr: 1e-3}
schedule:  # of 50 epochs: up until 5, down from 35 to 40
  name: piecewise
  points: [[0, 0.1], [10%, 1], [70%, 1], [80%, 0.1]]
eval:
  every: [{every: 2 epochs}, {every: 1 epoch, after: 50%}]
  monitor: brier_fde_k
  mode: min
log: {every: 50 steps, axis: samples}
