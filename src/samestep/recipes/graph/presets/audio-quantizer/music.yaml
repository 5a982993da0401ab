# DL-Art-School's instrument quantiser: each frame of a 256-band mel is a sum of five of 4,096 codes.
recipe: graph
options:
  data: null  # a folder of audio files
  val_data: null  # without it, a share of the files is held out
  vars: {sample_rate: 22050, bands: 256, channels: mean}
  dataset: {type: audio_folder, sample_rate: $sample_rate, channels: $channels, crop: 50944, val_share: 0.01}  # 200 frames
  val_dataset: {}
  trim: true
  networks:
    log_mel:
      type: log_mel
      sample_rate: $sample_rate
      bands: $bands
      fft: 16000
      hop: 256
      max_frequency: 11000
      normalize_window: true
      rescale: true
    quantizer: {type: music_quantizer, bands: $bands, width: 512, blocks: 8, layers: 3, codes: 4096, weights: null}
  phases:
    quantizer:
      injectors:
        mel: {network: log_mel, in: [audio, audio_lengths], out: [mel, mel_lengths]}
        coded: {network: quantizer, in: [mel, mel_lengths], out: [reconstruction, codes, round_errors, magnitude]}
      losses:
        rounds: {type: direct, in: round_errors}
        magnitude: {type: direct, in: magnitude, weight: 1e-5}
  evaluators:
    error: {type: mel_error, in: [reconstruction, mel, mel_lengths]}
    use: {type: code_use, network: quantizer, in: codes}
  pictures:
    mels: {type: mel, in: [mel, reconstruction, mel_lengths]}
  predict: {type: audio_codes, network: quantizer, mel: log_mel, channels: $channels}
steps: 50000
batch_size: 64
micro_batch_size: 8
precision: auto
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01, decay_norms_and_biases: false, clip_norm: 1}
schedule: {name: cosine, warmup: 500 steps}
eval: {every: 1000 steps, monitor: mse, mode: min}
log:
  every: 50 steps
  grad_norms: {encoder: quantizer.encoder, head: [quantizer.transformer, quantizer.to_code, quantizer.to_token]}
