"""The diffusion's parts, by the names that a config uses."""

PARTS = {
    "networks": {
        "diffusion_unet": "samestep.recipes.graph.diffusion.unet:UNet",
        "diffusion_process": "samestep.recipes.graph.diffusion.process:Process",
    },
    "injectors": {"diffusion_sampler": "samestep.recipes.graph.diffusion.process:Sampler"},
    "losses": {"diffusion": "samestep.recipes.graph.diffusion.process:DiffusionLoss"},
    "datasets": {"image_tiles": "samestep.recipes.graph.diffusion.data:Tiles"},
    "evaluators": {"frechet": "samestep.recipes.graph.diffusion.frechet:Frechet"},
    "predictors": {
        "diffusion_samples": "samestep.recipes.graph.diffusion.predictors:Samples",
        "diffusion_restorations": "samestep.recipes.graph.diffusion.predictors:Restorations",
    },
}
