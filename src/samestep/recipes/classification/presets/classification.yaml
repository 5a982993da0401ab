# The settings of the SageMaker fine-tuning example, as it runs on one GPU.
recipe: classification
options:
  model: mobilenetv2
  pretrained: true
  image_size: 224
  center_crop: 0.875
  all_scores: true
seed: 1
epochs: 3
batch_size: 128
micro_batch_size: 32  # lets four processes share a batch; the example's batch norm sees all 128
precision: auto
cudnn_benchmark: true
optimizer: {name: sgd, lr: 0.001, momentum: 0.9}
eval: {every: 1 epoch, monitor: top1}
log: {every: 10 steps}
