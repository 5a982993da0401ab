# improved-diffusion's unconditional CIFAR-10 model: 53 million parameters, for GPUs.
recipe: graph
options:
  data: null
  val_data: null
  vars: {size: 32, sampling_steps: 100}
  dataset: {type: image_tiles, size: $size, resize: $size, flip: false}
  val_dataset: {limit: 2048}  # each of these is sampled in every evaluation
  networks:
    unet:
      type: diffusion_unet
      width: 128
      multipliers: [1, 2, 2, 2]
      blocks: 3
      attention: [2, 4]
      dropout: 0.3
    process: {type: diffusion_process, schedule: cosine, timesteps: 4000}
  phases:
    unet:
      injectors:
        sample:
          type: diffusion_sampler
          network: unet
          process: process
          steps: $sampling_steps
          in: hq
          only: eval
      losses:
        diffusion: {type: diffusion, network: unet, process: process, in: hq, out: {implied: implied}}
  evaluators:
    # For FID: features: inception, and weights: the standard file.
    frechet: {type: frechet, features: resnet18.a1_in1k, in: [hq, sample]}
  val_losses: true
  pictures:
    hq: {type: image, range: [-1, 1]}
    implied: {type: image, range: [-1, 1]}
    sample: {type: image, range: [-1, 1]}
  predict: {type: diffusion_samples, network: unet, process: process, size: $size, steps: $sampling_steps}
steps: 500000
batch_size: 128
micro_batch_size: 32
precision: auto
cudnn_benchmark: true
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0}
ema: {decay: 0.9999}
eval: {every: 10000 steps, monitor: loss, mode: min, weights: ema, batch_size: 128}
log: {every: 100 steps}
