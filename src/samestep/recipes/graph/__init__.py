"""Several networks, ordered phases and timed losses over one named state, from a config alone."""
