# ESRGAN's first stage as its authors train it on DIV2K: RRDB with a pixel loss. It needs a GPU and days.
recipe: graph
options:
  data: null
  val_data: null
  vars: {scale: 4}
  dataset: {type: image_pairs, scale: $scale, crop: 128}
  val_dataset: {}
  networks:
    generator: {type: rrdb, width: 64, growth: 32, blocks: 23, scale: $scale, weights: null}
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
steps: 1000000
batch_size: 16
micro_batch_size: 4
precision: fp32  # bfloat16 is too coarse for the last grey level
cudnn_benchmark: true
optimizer: {name: adam, lr: 2e-4, betas: [0.9, 0.99]}
schedule: {name: cosine, period: 250000 steps, min_lr: 1e-7}
eval: {every: 5000 steps, monitor: psnr, mode: max, batch_size: 1}
log: {every: 100 steps}
