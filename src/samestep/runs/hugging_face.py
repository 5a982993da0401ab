"""A Hugging Face or PEFT model in a task, as a folder that loads without samestep.

These libraries drop what they do not expect, and say nothing. So an adapter is compared with what training has changed,
and a whole model is loaded again and compared with the trained one.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from samestep.engine.four_bit import keep_unpacked
from samestep.errors import InputError, abridge, suggest
from samestep.randomness import seed_for_build

logger = logging.getLogger(__name__)

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""A module's arguments."""


def find_model(task: nn.Module, name: str) -> str:
    """The name of the outermost module that can save itself; of several, that of the one that is trained."""
    found: dict[str, nn.Module] = {}
    for path, module in task.get_submodule(name).named_modules(prefix=name):
        if hasattr(module, "save_pretrained") and not any(f"{path}.".startswith(f"{outer}.") for outer in found):
            if not path:
                return path
            found[path] = module
    trained = [path for path, module in found.items() if any(p.requires_grad for p in module.parameters())]
    if len(names := trained or list(found)) == 1:
        return names[0]
    if names:
        raise InputError(f"The task has several Hugging Face models. Say which: module=NAME. {suggest('', names)}")
    raise InputError(
        f"{f'{name!r}' if name else 'The task'} has no Hugging Face model to merge or to write as a folder. "
        "Use --format safetensors or pth, or write your own exports: see the setting `serving`."
    )


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def changed_keys(built: Mapping[str, Any], trained: Mapping[str, Any]) -> set[str]:
    return {
        key
        for key, value in trained.items()
        if isinstance(value, Tensor) and key in built and not _is_equal(value, built[key])
    }


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))


def save_adapter(model: Any, changed: set[str], folder: Path) -> None:
    """`changed` has the keys of its state dict whose values are no longer those that the recipe builds."""
    from peft import get_peft_model_state_dict

    adapters, state = set(model.peft_config), model.state_dict()
    saved = {_memory(v) for name in adapters for v in get_peft_model_state_dict(model, adapter_name=name).values()}
    if lost := [k for k in state if k in changed and _memory(state[k]) not in saved and not adapters & {*k.split(".")}]:
        raise InputError(
            f"An adapter would not hold these weights of its base, which have changed: {abridge(lost, 3)}.\n"
            "Add merge=true for the whole model. In a new run, name their modules in the adapter's modules_to_save."
        )
    model.save_pretrained(folder)


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


@torch.no_grad()
def merged(model: Any) -> Any:
    """The base, with the adapter in its weights. An output layer that no longer equals the embedding is untied."""
    if not has_adapter(model):
        raise InputError(f"merge: a {type(model).__name__} has no PEFT adapter to merge. Leave this out.")
    if not hasattr(model, "merge_and_unload"):
        raise InputError(
            "merge: only an adapter that changes weights, as LoRA does, can be merged, in a model that "
            "peft.get_peft_model has made. Leave this out to export the adapter."
        )
    _untie_adapted(model)
    whole = model.merge_and_unload()
    config = getattr(whole, "config", None)
    head = whole.get_output_embeddings() if hasattr(whole, "get_output_embeddings") else None
    if head is not None and config is not None:
        embedding = whole.get_input_embeddings().weight
        if not _is_equal(head.weight, embedding):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        elif getattr(config, "tie_word_embeddings", False):
            head.weight = embedding
    return whole


def _untie_adapted(model: nn.Module) -> None:
    """Or a merge into the output layer would change the embedding too."""
    uses: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        uses[id(parameter)] = uses.get(id(parameter), 0) + 1
    for module in model.modules():
        weight = getattr(module._modules.get("base_layer"), "weight", None)
        if weight is not None and uses.get(id(weight), 0) > 1:
            module.get_submodule("base_layer").weight = copy.deepcopy(weight)


def save_whole(model: Any, call: Call | None, folder: Path, *, merges: bool) -> None:
    """`call` has arguments on which the loaded model must answer as the trained one does."""
    expected = _answer(model, call)
    model = merged(model) if merges else model
    model.save_pretrained(folder)
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return
    try:
        loaded = type(model).from_pretrained(folder, dtype=model.dtype).eval()
    except Exception as error:  # a class of the user's may need more arguments
        logger.warning("The folder could not be checked, as from_pretrained fails here: %s", error)
        return
    keep_unpacked(loaded)
    theirs = loaded.state_dict()
    lost = [
        key
        for key, value in model.state_dict().items()
        if key not in theirs or not _is_equal(value.to(theirs[key].dtype), theirs[key])
    ]
    if lost or not _is_close(_answer(loaded, call), expected, model):
        found = f"other weights than the trained ones: {abridge(lost, 3)}" if lost else "other outputs than it gave"
        fix = "Leave out merge=true to export the adapter" if merges else "Use --format safetensors"
        raise InputError(f"Loaded from a folder, this model would have {found}. Nothing was written.\n{fix}.")


@torch.no_grad()
def _answer(model: Callable[..., Any], call: Call | None) -> list[Tensor]:
    if call is None:
        return []
    seed_for_build(0)
    arguments, keywords = copy.deepcopy(call)
    returned = model(*arguments, **keywords)
    values = tree_leaves(list(returned.values()) if isinstance(returned, Mapping) else returned)
    return [value for value in values if isinstance(value, Tensor) and value.is_floating_point() and value.dim()]


def _is_close(found: list[Tensor], expected: list[Tensor], model: nn.Module) -> bool:
    """A merge rounds differently, and that is all."""
    tolerance = 1e-4 if all(parameter.itemsize >= 4 for parameter in model.parameters()) else 5e-2
    pairs = [[each.float().nan_to_num(0, 0, 0) for each in pair] for pair in zip(found, expected, strict=False)]
    return all(a.shape == b.shape and (a - b).norm() <= tolerance * b.norm() for a, b in pairs)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if tokenizer is None:
        logger.info("The folder gets no tokenizer or processor, as the job names none: Job(tokenizer=).")
        return
    if isinstance(tokenizer, str):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    tokenizer.save_pretrained(folder)
