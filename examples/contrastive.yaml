# samestep train examples/contrastive.yaml --out runs/search
# samestep export runs/search --format folder --out encoder
recipe: contrastive.py:build
steps: 12
batch_size: 128
micro_batch_size: 32
optimizer: {name: adamw, lr: 1e-4, decay_norms_and_biases: false}
schedule: {name: cosine, warmup: 2}
eval: {every: 6, at_start: true, batch_size: 128}
