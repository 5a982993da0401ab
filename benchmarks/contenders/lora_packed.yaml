# Two rows hold as many tokens as eight paragraphs do on average, so there are as many steps.
recipe: lora_packed.py:build
epochs: 1
batch_size: 2
precision: fp32
optimizer: {name: adamw, lr: 1e-3, clip_norm: 1.0}
schedule: {name: cosine, warmup: 10%}
checkpoint: {weights: trainable}
