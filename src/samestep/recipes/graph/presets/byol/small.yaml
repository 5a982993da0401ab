# BYOL with timm's smallest ResNet at 32 pixels, in about three minutes on two CPU cores.
recipe: graph
options:
  data: null
  val_data: null
  vars: {size: 32, eval_size: 64, val_share: 0.1}  # crops magnify, so whole images are shown larger
  dataset:
    type: two_views
    size: $size
    val_share: $val_share
    # Mild: a short run cannot learn enough about shapes to afford forgetting colour.
    min_area: 0.15
    jitter: [0.4, 0.4, 0.2, 0.02]
    grey_chance: 0
    blur_chance: 0
  val_dataset: {type: probe_images, size: $eval_size, val_share: $val_share, limit: 2000}
  networks:
    backbone: {type: timm_backbone, model: test_resnet, size: $size}
    byol: {type: byol, backbone: backbone, hidden: 512, output: 128, decay: 0.98}
  phases:
    byol:
      injectors:
        pair: {network: byol, in: [view_a, view_b], out: [predictions, targets], only: train}
        embedding: {network: backbone, in: image, only: eval}
      losses:
        byol: {type: byol, in: [predictions, targets]}
  evaluators:
    probe: {type: probe, in: [embedding, label, is_reference]}
  pictures: {view_a: image, view_b: image}
  pictures_every: 320
  predict: {type: embeddings, network: backbone, size: $eval_size}
steps: 640
batch_size: 64
micro_batch_size: 32
optimizer: {name: adamw, lr: 2e-3, betas: [0.9, 0.99], weight_decay: 0.05}  # LARS is for large batches
schedule: {name: cosine, warmup: 5%}
eval:
  every: [{every: 1}, {every: 160, after: 2}]  # the first shows where an untrained backbone stands
  monitor: knn
  mode: max
  batch_size: 100
log: {every: 20 steps}
