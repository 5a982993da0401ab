# BYOL with a ResNet-50 at 224 pixels, as DL-Art-School trains it, for GPUs.
recipe: graph
options:
  data: null
  val_data: null
  vars: {size: 224, eval_size: 224, val_share: 0.1}
  dataset: {type: two_views, size: $size, val_share: $val_share}
  val_dataset: {type: probe_images, size: $eval_size, val_share: $val_share}
  networks:
    backbone: {type: timm_backbone, model: resnet50, size: $size}
    byol: {type: byol, backbone: backbone, hidden: 4096, output: 256, decay: 0.99}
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
  pictures_every: 5000
  predict: {type: embeddings, network: backbone, size: $eval_size}
steps: 300000
batch_size: 256
micro_batch_size: 64
precision: auto
cudnn_benchmark: true
optimizer:
  name: lars
  lr: 0.2
  momentum: 0.9
  weight_decay: 1.5e-6
  decay_norms_and_biases: false
  args: {trust: 0.001}
schedule: {name: cosine, period: 100000, restart_weights: [0.5, 0.25]}
eval: {every: 5000 steps, monitor: knn, mode: max}
log: {every: 100 steps}
