# yaml-language-server: $schema=samestep.schema.json
recipe: task.py:build
options: {width: 64}
epochs: 6
batch_size: 64        # over all processes
micro_batch_size: 16  # so up to four processes can share a batch
bitwise: true         # the same bits on any number of them
precision: auto       # bfloat16 where that is faster; on GPUs, also try micro_batch_size: auto
workers: 0            # the points are in memory; leave this out for data that is read from files
optimizer: {name: adamw, lr: 1e-2}
schedule: {name: cosine, warmup: 5%}
eval: {every: 2 epochs, monitor: accuracy}
