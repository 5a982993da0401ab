"""Fine-tuning an image classifier on folders of images."""
