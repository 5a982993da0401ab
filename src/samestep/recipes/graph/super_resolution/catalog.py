"""The parts for super-resolution and GANs."""

_HERE = "samestep.recipes.graph.super_resolution"

PARTS = {
    "networks": {
        "rrdb": f"{_HERE}.rrdb:RRDB",
        "light_rrdb": f"{_HERE}.rrdb:LightRRDB",
        "vgg_discriminator": f"{_HERE}.discriminator:VggDiscriminator",
        "vgg19_features": f"{_HERE}.perceptual:Vgg19Features",
        "timm_features": f"{_HERE}.perceptual:TimmFeatures",
    },
    "injectors": {"image_patch": f"{_HERE}.patches:ImagePatch"},
    "losses": {
        "feature": f"{_HERE}.perceptual:Feature",
        "generator_gan": f"{_HERE}.gan:GeneratorGan",
        "discriminator_gan": f"{_HERE}.gan:DiscriminatorGan",
        "translational": f"{_HERE}.patches:Translational",
    },
    "datasets": {"image_pairs": f"{_HERE}.pairs:ImagePairs"},
    "evaluators": {"psnr_ssim": f"{_HERE}.scores:psnr_ssim", "feature": f"{_HERE}.perceptual:Feature"},
    "predictors": {"upscale": f"{_HERE}.upscale:Upscale"},
}
