recipe: digits.py:build
options: {width: 32}
epochs: 20
batch_size: 64
micro_batch_size: 16
bitwise: true
optimizer: {name: adamw, lr: 3e-3}
schedule: {name: cosine, warmup: 1 epoch}
eval: {every: 5 epochs, monitor: accuracy}
