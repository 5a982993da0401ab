# DL-Art-School's ×2 restoration to 256 pixels: 270 million parameters, for GPUs.
recipe: graph
options:
  data: null
  val_data: null
  vars: {size: 256, scale: 2, sampling_steps: 50}
  dataset: {type: image_tiles, size: $size, scale: $scale}
  val_dataset: {limit: 512}  # each of these is sampled in every evaluation
  networks:
    unet:
      type: diffusion_unet
      width: 192
      multipliers: [1, 1, 2, 2, 4, 4]
      blocks: 2
      attention: [8, 16]
      condition_channels: 5  # the small image, and its two corruption strengths
    process: {type: diffusion_process, schedule: linear, timesteps: 4000}
  phases:
    unet:
      injectors:
        sample:
          type: diffusion_sampler
          network: unet
          process: process
          steps: $sampling_steps
          in: [hq, lq, corruption]
          only: eval
      losses:
        diffusion: {type: diffusion, network: unet, process: process, in: [hq, lq, corruption], out: {implied: implied}}
  evaluators:
    # For FID: features: inception, and weights: the standard file.
    frechet: {type: frechet, features: resnet18.a1_in1k, in: [hq, sample]}
  val_losses: true
  pictures:
    hq: {type: image, range: [-1, 1]}
    lq: {type: image, range: [-1, 1]}
    implied: {type: image, range: [-1, 1]}
    sample: {type: image, range: [-1, 1]}
  predict:
    type: diffusion_restorations
    network: unet
    process: process
    size: $size
    scale: $scale
    steps: $sampling_steps
steps: 200000
batch_size: 256
micro_batch_size: 8
precision: auto
cudnn_benchmark: true
optimizer: {name: adamw, lr: 3e-4, betas: [0.9, 0.9999], weight_decay: 0}
schedule: {name: multistep, milestones: [50000, 100000, 150000], gamma: 0.5}
ema: {decay: 0.999}
eval: {every: 500 steps, monitor: loss, mode: min, weights: ema}
log: {every: 10 steps}
