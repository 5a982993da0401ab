# samestep train examples/language_model.yaml options.data=my_text.txt --out runs/text
recipe: language_model.py:build
epochs: 2
batch_size: 8
micro_batch_size: 4
optimizer: {name: adamw, lr: 1e-4, clip_norm: 1.0, decay_norms_and_biases: false}
schedule: {name: cosine, warmup: 5%}
eval: {every: 1 epoch, monitor: loss}
