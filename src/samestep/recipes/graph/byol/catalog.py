"""BYOL's parts, by the names that a config uses."""

PARTS = {
    "networks": {
        "timm_backbone": "samestep.recipes.graph.backbone:TimmBackbone",
        "byol": "samestep.recipes.graph.byol.network:Byol",
    },
    "losses": {"byol": "samestep.recipes.graph.byol.network:byol_loss"},
    "datasets": {
        "two_views": "samestep.recipes.graph.byol.data:TwoViews",
        "probe_images": "samestep.recipes.graph.byol.data:ProbeImages",
    },
    "evaluators": {"probe": "samestep.recipes.graph.byol.probe:Probe"},
    "predictors": {"embeddings": "samestep.recipes.graph.byol.predictor:Embeddings"},
}
