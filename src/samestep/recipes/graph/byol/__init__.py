"""Bootstrap Your Own Latent: image features learnt without labels, and probes that score them."""
