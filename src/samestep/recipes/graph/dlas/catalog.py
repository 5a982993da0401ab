"""DL-Art-School's data sets."""

PARTS = {
    "datasets": {
        "dlas_images": "samestep.recipes.graph.dlas.data:Images",
        "dlas_views": "samestep.recipes.graph.dlas.data:Views",
    },
}
