"""Denoising diffusion: the U-Net, its loss, its samplers and the Fréchet distance."""
