# Five narrow cells, trained from scratch on two CPU cores. The network sees images at about half their size,
# and is scored at full size.
recipe: segmentation
options:
  # CamVid's. Cityscapes, PASCAL VOC and COCO bring their own.
  classes: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
  ignore_label: 11

  variant: official
  size: 16
  network_path: [0, 1, 0, 1, 2]
  # Every block has an identity as one of its operations, which makes a short run learn faster.
  genotype: [[1, 6], [0, 3], [4, 3], [3, 3], [8, 4], [7, 3], [13, 6], [12, 3], [19, 6], [18, 3]]
  block_multiplier: 2
  stem_width: 32
  aspp_width: 32
  aspp_dilations: [1, 2, 4]
  aspp_pooling: false  # the mean of a small crop says little about the mean of a whole image
  skip_width: 16
  decoder_width: 32
  dropout: [0, 0]
  bn_momentum: 0.05

  criterion: cross_entropy
  class_balance: 0.4
  dice_weight: 0.5
  loss_stride: 2  # the logits have a quarter of the crop's resolution anyway
  crop_size: [97, 129]
  rare_crops: 0.5
  scale_range: [0.4, 0.75]
  jitter: 0.2
  eval_scales: [0.45, 0.6, 0.8]
steps: 3000
batch_size: 8
micro_batch_size: 4
workers: 0
optimizer: {name: adamw, lr: 8e-3, betas: [0.9, 0.99], weight_decay: 0.03, decay_norms_and_biases: false}
schedule: {name: polynomial, power: 1, warmup: 3%}
eval: {every: 1500 steps, monitor: miou, mode: max, batch_size: 2}
log: {every: 100 steps}
