"""Makes `save_pretrained` of Hugging Face's libraries work on a sharded model."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.errors import ShardingError
from shardwright.model.parallelize import owner_of, refuse_unfilled, sync_ranks
from shardwright.model.sharded_model import ADAPTERS
from shardwright.params.borrowed import copies, in_place_of_weights, is_gathered_copy
from shardwright.runtime.caller import Caller, called_from
from shardwright.training import hf_weights, peft_adapters
from shardwright.training.data import gather
from shardwright.training.export import FILE_BYTES, on_first_host, write_folder
from shardwright.utils.units import parse_bytes

_UNDERSTOOD = {"save_directory", "is_main_process", "max_shard_size", "save_function", "state_dict"}


def _adapt(root: nn.Module) -> None:
    for module in nn.Module.modules(root):
        if hasattr(type(module), "save_pretrained"):
            own: Any = module.save_pretrained
            vars(module)["save_pretrained"] = update_wrapper(
                partial(_save, module, own), own, updated=()
            )


ADAPTERS.append(_adapt)


def _save(model: nn.Module, save: Callable[..., object], /, *args: object, **kwargs: Any) -> None:
    """Every rank calls it, unless it is given whole weights."""
    if any(map(is_gathered_copy, model.parameters())):  # inside `_save_from_first_rank`
        save(*args, **kwargs)
        return
    call = inspect.signature(save).bind(*args, **kwargs)
    given = {**call.arguments, **call.arguments.get("kwargs", {})}
    state = given.get("state_dict")
    if state is not None and not any(isinstance(x, DTensor) for x in state.values()):
        empty = {name for name, x in model.state_dict().items() if x.shape == (0,)}
        # Only the first rank is given the weights. The others must not overwrite its files.
        if all(name in empty for name, x in state.items() if x.shape == (0,)):
            save(*args, **kwargs)
        return
    control = sync_ranks(model, SyncPoint.SAVE_PRETRAINED)
    if peft_adapters.has_adapters(model):
        converts = given.get("path_initial_model_for_weight_conversion") is not None
        _save_adapters(model, partial(save, *args, **kwargs), state, control, converts)
    elif not (hf_weights.is_pretrained_model(model) or hf_weights.is_diffusion_model(model)):
        _save_from_first_rank(model, partial(save, *args, **kwargs), control)
    else:
        defaults = {name: one.default for name, one in call.signature.parameters.items()}
        others = {n for n, x in given.items() if n != "kwargs" and x is not defaults.get(n)}
        others -= _UNDERSTOOD | (
            {"safe_serialization"} if given.get("safe_serialization") else set()
        )
        if others or not (state is None or state.keys() == model.state_dict().keys()):
            refused = min(others, default="partial state_dict")
            raise ShardingError(
                f"save_pretrained of a sharded model takes no {refused}. "
                "Save without it, and load what was saved in one process."
            )
        most = parse_bytes(given.get("max_shard_size") or FILE_BYTES, "max_shard_size")
        write_folder(model, given["save_directory"], None, most, keeps_adapter=True, state=state)


def _save_from_first_rank(
    model: nn.Module, save: Callable[[], object], control: ControlGroup
) -> None:
    """For a class with a format of its own. Rank 0's host holds the full weights meanwhile."""
    refuse_unfilled(model)
    gathered = copies(model.modules(), lambda weight: on_first_host(weight, control.is_first))
    # `save` may call the model, as sentence-transformers does for its model card.
    with in_place_of_weights(gathered), called_from(Caller.WHOLE, owner_of(model), None):
        control.raise_on_all(lambda: control.is_first and save())


def _save_adapters(
    model: nn.Module, save: Callable[..., object], state: Any, control: ControlGroup, converts: bool
) -> None:
    """`peft` writes only adapters and perhaps embeddings, so only those are gathered."""
    refuse_unfilled(model)
    wanted = peft_adapters.stored_with_adapters(model)
    state = model.state_dict() if state is None else state
    whole = on_first_host({n: x for n, x in state.items() if n in wanted}, control.is_first)
    write = partial(_save_converted, model, save) if converts else save
    with _prompts_computed(model):
        control.raise_on_all(lambda: control.is_first and write(state_dict=whole))


def _save_converted(
    model: nn.Module, save: Callable[..., object], state_dict: dict[str, Tensor]
) -> None:
    """To convert PiSSA or OLoRA, `peft` adds the initial adapter and reads the model's own state.

    Only rank 0 runs this, so hooks supply `state_dict`, and the model's flags are restored.
    """

    def replace_entry(
        key: str, tensor: Tensor, _: object, state: Any, prefix: str, *__: Any
    ) -> None:
        state[prefix + key] = tensor.to(state[prefix + key].device)

    with ExitStack() as stack:
        for name, tensor in state_dict.items():
            path, _, key = name.rpartition(".")
            hook = partial(replace_entry, key, tensor)
            stack.enter_context(model.get_submodule(path).register_state_dict_post_hook(hook))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        save(state_dict=None)


def _prompts_computed(model: Any) -> AbstractContextManager[None]:
    """`peft` would run its prompt encoders as it saves, and so on one rank."""
    names = [name for name, config in model.peft_config.items() if config.is_prompt_learning]
    if not names:
        return nullcontext()
    prompts = {name: gather(model.get_prompt_embedding_to_save(name)) for name in names}
    return torch_private.set_temporarily(model, "get_prompt_embedding_to_save", prompts.get)
