"""Whether a lower or a higher value is better, as far as its name tells."""

import re
from typing import Literal

_LOWER = re.compile(
    r"errors?|err|perplexity|ppl|nll|entropy|xent|ce|bce|bp[bcd]|kld?|divergence|r?mse|rmsle|msle|mae|s?mape|l[12]|rmsd|"
    r"[wctdep]er|[fk]id|fad|fvd|frechet|lpips|niqe|mcd|(min|avg)?[af]de|mr|miss|epe|mpjpe|hausdorff|chamfer|distance|dist|"
    r"brier|crps|ece|fpr|fnr|regret|cost|penalty|residual"
)
_HIGHER = re.compile(
    r"acc|accuracy|top\d*|f1|fscore|m?iou|dice|auc|auroc|m?ap|precision|recall|psnr|ssim|s[nd]r|bleu|rouge\w*|r2|mrr|ndcg|"
    r"correlation|corr|reward|return"
)


def usual_mode(name: str) -> Literal["min", "max"] | None:
    """A loss is minimised. Otherwise the last well-known word decides, as in `top1_error` and `error_detection_f1`."""
    words = re.findall(r"[a-z]+\d*|\d+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).lower())
    if any(word.rstrip("0123456789").endswith(("loss", "losses")) for word in words):
        return "min"
    for word in reversed(words):
        if _HIGHER.fullmatch(word) or _HIGHER.fullmatch(word.rstrip("0123456789")):
            return "max"
        if _LOWER.fullmatch(word) or _LOWER.fullmatch(word.rstrip("0123456789")):
            return "max" if "neg" in words else "min"
    return "min" if "loss" in name else None
