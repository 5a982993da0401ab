"""Super-resolution with pixel, perceptual and adversarial losses."""
