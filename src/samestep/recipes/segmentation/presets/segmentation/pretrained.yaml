# Fine-tunes the first three stages of ResNet-18 under a light decoder, on two CPU cores.
recipe: segmentation
options:
  classes: camvid  # for plain folders. Name your own, or give a palette
  backbone: timm/resnet18.a1_in1k
  backbone_stride: 16  # the last stage has three quarters of the weights, and small crops leave it little to see
  freeze: 0.33  # the stem and the first stage, whose maps are the largest
  decoder_width: 48
  bn_momentum: 0.03

  criterion: cross_entropy
  class_balance: 0.3
  dice_weight: 0.7
  crop_size: [112, 128]
  rare_crops: 0.6
  scale_range: [0.7, 1.6]
  jitter: 0.25
  class_prior: 0.2
  eval_scales: [0.75, 1, 1.4]
  eval_flip: true
steps: 1600
batch_size: 12
micro_batch_size: 6
workers: 0
# This backbone's weights are ten times as large as most, so it takes the decoder's rate. Give another one less:
# groups: [{match: net.backbone, lr_scale: 0.1}]
optimizer: {name: adamw, lr: 4e-3, betas: [0.9, 0.99], weight_decay: 0.01, decay_norms_and_biases: false}
schedule: {name: polynomial, power: 1, warmup: 4%}
eval: {every: 100%, monitor: miou, batch_size: 1}
log: {every: 50 steps}
