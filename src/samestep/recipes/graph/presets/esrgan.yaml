# ESRGAN's second stage as its authors train it on DIV2K. Start it from the first:
# options.networks.generator.weights=RUN, or a public RRDB_PSNR_x4 file.
recipe: graph
options:
  data: null
  val_data: null
  vars: {scale: 4, crop: 128, relativistic: true}
  dataset: {type: image_pairs, scale: $scale, crop: $crop}
  val_dataset: {}
  networks:
    generator: {type: rrdb, width: 64, growth: 32, blocks: 23, scale: $scale, weights: null}
    discriminator: {type: vgg_discriminator, width: 64, size: $crop, norm: batch}
    features: {type: vgg19_features, layers: [conv5_4], pretrained: true, frozen: true, weights: null}
  phases:
    generator:
      injectors:
        sr: {network: generator, in: lq}
      losses:
        pixel: {type: pix, in: [sr, hq], criterion: l1, weight: 0.01}
        perceptual: {type: feature, network: features, in: [sr, hq], weight: 1}
        gan: {type: generator_gan, network: discriminator, in: [sr, hq], relativistic: $relativistic, weight: 0.005}
    discriminator:
      losses:
        gan: {type: discriminator_gan, network: discriminator, in: [sr, hq], relativistic: $relativistic}
  evaluators:
    scores: {type: psnr_ssim, in: [sr, hq], border: $scale}
    perceptual: {type: feature, network: features, in: [sr, hq]}
  pictures: {sr: image}
  predict: {type: upscale, network: generator}
steps: 400000
batch_size: 16
micro_batch_size: 16  # batch norm and the relativistic means see one micro-batch; make it smaller for several GPUs
precision: fp32  # bfloat16 is too coarse for the last grey level
cudnn_benchmark: true
optimizer: {name: adam, lr: 1e-4, betas: [0.9, 0.99]}
schedule: {name: multistep, milestones: [50000, 100000, 200000, 300000], gamma: 0.5}
ema: {decay: 0.999}
eval: {every: 5000 steps, monitor: perceptual, mode: min, batch_size: 1, weights: ema}
log: {every: 100 steps}
