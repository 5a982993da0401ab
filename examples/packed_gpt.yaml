# samestep train examples/packed_gpt.yaml 'options.prose=web/*.jsonl.gz' 'options.code=s3://bucket/code/*.parquet' \
#     options.val=val.jsonl --out runs/gpt
recipe: packed_gpt.py:build
steps: 2000
batch_size: 32
micro_batch_size: 8
batch_warmup: {start: 8, over: 5%}
optimizer: {name: adamw, lr: 2e-3, clip_norm: 1.0, decay_norms_and_biases: false}
schedule: {name: cosine, warmup: 5%}
eval: {every: 25%, monitor: loss}
