# Adds texture to a run of super-resolution/small, in a few minutes on two CPU cores.
# Start it from that run: options.networks.generator.weights=RUN
recipe: graph
options:
  data: null
  val_data: null
  vars: {scale: 4, crop: 96, relativistic: true}
  dataset: {type: image_pairs, scale: $scale, crop: $crop, min_zoom: 0.6}
  val_dataset: {}
  networks:
    generator: {type: light_rrdb, width: 48, growth: 24, blocks: 1, scale: $scale, weights: null}
    discriminator: {type: vgg_discriminator, width: 16, size: $crop, norm: batch}
    features: {type: timm_features, model: resnet18.a1_in1k, stages: [1, 2], pretrained: true, frozen: true, weights: null}
  phases:
    generator:
      injectors:
        sr: {network: generator, in: lq}
      losses:
        pixel: {type: pix, in: [sr, hq], criterion: l1, weight: 1}
        perceptual: {type: feature, network: features, in: [sr, hq], weight: 0.2}
        # It waits until the discriminator has learnt something.
        gan: {type: generator_gan, network: discriminator, in: [sr, hq], relativistic: $relativistic, weight: 0.005, after: 20}
    discriminator:
      losses:
        gan: {type: discriminator_gan, network: discriminator, in: [sr, hq], relativistic: $relativistic}
  evaluators:
    scores: {type: psnr_ssim, in: [sr, hq], border: $scale}
    perceptual: {type: feature, network: features, in: [sr, hq]}
  pictures: {sr: image}
  predict: {type: upscale, network: generator}
steps: 400
batch_size: 8
micro_batch_size: 4
optimizer: {name: adam, lr: 3e-4, betas: [0.9, 0.99]}
phases:
  discriminator: {optimizer: {lr: 1e-3}}
schedule: {name: cosine, warmup: 2%}
ema: {decay: 0.95}
eval: {every: 25%, monitor: perceptual, mode: min, batch_size: 1, weights: ema}
log: {every: 20 steps}
