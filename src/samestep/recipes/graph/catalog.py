"""The parts that belong to no family. Each family's folder has a catalog of the same form."""

PARTS = {
    "injectors": {
        "call": "samestep.recipes.graph.injectors:Call",
        "for_each": "samestep.recipes.graph.injectors:ForEach",
        "noise": "samestep.recipes.graph.injectors:noise",
        "rescale": "samestep.recipes.graph.injectors:rescale",
        "concatenate": "samestep.recipes.graph.injectors:concatenate",
        "detach": "samestep.recipes.graph.injectors:detach",
    },
    "losses": {
        "direct": "samestep.recipes.graph.losses:direct",
        "pix": "samestep.recipes.graph.losses:pix",
        "cross_entropy": "samestep.recipes.graph.losses:cross_entropy",
    },
    "pictures": {
        "image": "samestep.recipes.graph.pictures:Image",
        "histogram": "samestep.recipes.graph.pictures:Histogram",
    },
}
