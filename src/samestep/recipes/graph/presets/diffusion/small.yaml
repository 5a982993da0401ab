# ×2 restoration of 32-pixel tiles, in about four minutes on two CPU cores.
recipe: graph
options:
  data: null
  val_data: null
  vars: {size: 32, scale: 2, sampling_steps: 16}
  dataset: {type: image_tiles, size: $size, scale: $scale, resize: 64}
  val_dataset: {limit: 64}  # each of these is sampled in every evaluation
  networks:
    unet:
      type: diffusion_unet
      width: 16
      multipliers: [1, 2, 4]
      blocks: 1
      attention: []
      condition_channels: 5  # the small image, and its two corruption strengths
    # Near pure noise, a small error in the noise is a large one in the image. A velocity spares a short run that.
    process: {type: diffusion_process, schedule: cosine, timesteps: 1000, predicts: velocity}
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
    frechet: {type: frechet, features: random, in: [hq, sample]}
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
    method: ddim  # less grainy in so few steps
steps: 800
batch_size: 16
micro_batch_size: 8
optimizer: {name: adamw, lr: 3e-3, betas: [0.9, 0.99], weight_decay: 0, clip_norm: 1}
schedule: {name: cosine, warmup: 3%}
ema: {decay: 0.98}
eval:
  every: [{every: 1}, {every: 200, after: 2}]  # the first shows where an untrained network stands
  monitor: loss
  mode: min
  weights: ema
  batch_size: 16
log: {every: 20 steps}
