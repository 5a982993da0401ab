#!/bin/sh
# The entry point for an image with the training toolkit, or for the SDK's ModelTrainer.
# Everything comes from the hyperparameters.
exec samestep train "$@"
