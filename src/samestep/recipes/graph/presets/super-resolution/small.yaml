# A light RRDB with a pixel loss, in about ten minutes on two CPU cores.
recipe: graph
options:
  data: null
  val_data: null
  vars: {scale: 4}
  dataset: {type: image_pairs, scale: $scale, crop: 96, min_zoom: 0.6}
  val_dataset: {}
  networks:
    generator: {type: light_rrdb, width: 48, growth: 24, blocks: 1, scale: $scale, weights: null}
  phases:
    generator:
      injectors:
        sr: {network: generator, in: lq}
      losses:
        pixel: {type: pix, in: [sr, hq], criterion: l1}
  evaluators:
    scores: {type: psnr_ssim, in: [sr, hq], border: $scale}
  pictures: {sr: image}
  predict: {type: upscale, network: generator}
steps: 4200
batch_size: 8
micro_batch_size: 4
optimizer: {name: adam, lr: 2e-3, betas: [0.9, 0.99]}
schedule: {name: polynomial, power: 1, warmup: 3%}
eval: {every: 25%, monitor: psnr, mode: max, batch_size: 1}
log: {every: 100 steps}
