# Fine-tunes ResNet-18 on two CPU cores.
recipe: classification
options:
  model: timm/resnet18.a1_in1k
  pretrained: true
  freeze: 0.75  # all but the last stage, so most of the network needs no backward pass
  freeze_batch_norm: true  # eight images give poor statistics
  image_size: 160
  eval_size: 224  # random crops magnify, so objects have their training size at a higher resolution
  center_crop: 0.95
  random_crop: 0.5
  flip: true
  label_smoothing: 0.1
  all_scores: true
steps: 240  # not epochs: a small folder gets enough updates, and a large one takes no longer
batch_size: 16
micro_batch_size: 8
optimizer:
  name: adamw
  lr: 1e-3
  weight_decay: 0.01
  groups: [{match: head, lr_scale: 10}]
schedule: {name: cosine, warmup: 10%}
eval: {every: 100%, monitor: top1, batch_size: 16}
log: {every: 10 steps}
