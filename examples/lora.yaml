# samestep train examples/lora.yaml --out runs/lora
# samestep export runs/lora --format folder --out adapter
# samestep export runs/lora --format folder --out merged merge=true
recipe: lora.py:build
steps: 40
batch_size: 8
micro_batch_size: 4
optimizer: {name: adamw, lr: 1e-3, clip_norm: 1.0}
schedule: {name: cosine, warmup: 10%}
eval: {every: 20, at_start: true}
checkpoint: {every: 20, weights: trainable}
