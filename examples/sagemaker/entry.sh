#!/bin/sh
# The entry point for an image with the SageMaker training toolkit. Everything comes from the hyperparameters.
exec samestep train "$@"
