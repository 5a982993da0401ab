"""What a run needs to train as DL-Art-School's script does. `samestep compat dlas` sets it, as `options.dlas`."""
