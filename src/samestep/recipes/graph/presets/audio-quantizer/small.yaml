# A narrow speech VAE with 256 codes, for about a minute on two CPU cores.
recipe: graph
options:
  data: null  # a folder of audio files
  val_data: null  # without it, a share of the files is held out
  vars: {sample_rate: 22050, bands: 80}
  dataset: {type: audio_folder, sample_rate: $sample_rate, crop: 16128, val_share: 0.1}  # 64 frames
  val_dataset: {}
  sort_by_length: true
  trim: true
  networks:
    log_mel: {type: log_mel, sample_rate: $sample_rate, bands: $bands, max_frequency: 8000, rescale: true}
    vae: {type: speech_vae, bands: $bands, width: 64, blocks: 1, codes: 256, code_width: 16, decay: 0.98, weights: null}
  phases:
    vae:
      injectors:
        mel: {network: log_mel, in: [audio, audio_lengths], out: [mel, mel_lengths]}
        coded: {network: vae, in: [mel, mel_lengths], out: [reconstruction, codes, commitment]}
      losses:
        mse: {type: mel_mse, in: [reconstruction, mel, mel_lengths]}
        commitment: {type: direct, in: commitment, weight: 0.25}
  evaluators:
    error: {type: mel_error, in: [reconstruction, mel, mel_lengths]}
    use: {type: code_use, network: vae, in: codes}
  pictures:
    mels: {type: mel, in: [mel, reconstruction, mel_lengths]}
  predict: {type: audio_codes, network: vae, mel: log_mel}
steps: 1250  # not epochs: a small folder gets enough updates, and a large one takes no longer
batch_size: 16
micro_batch_size: 8
optimizer: {name: adamw, lr: 3e-3, betas: [0.9, 0.98], weight_decay: 0.01, clip_norm: 1}
schedule: {name: cosine, warmup: 5%}
eval: {every: 25%, monitor: mse, mode: min, batch_size: 16}
log: {every: 50 steps}
