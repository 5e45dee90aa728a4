"""The ways to run a model. A finding's script quotes them, so each uses nothing but torch and its own arguments."""

from typing import Any

import torch


def forward(model: Any, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def decoded(model: Any, args: Any, kwargs: Any, decode: Any) -> Any:
    return decode(model, *args, **kwargs)


# Earlier calls


def in_eval_mode(model: Any, args: Any, kwargs: Any, other_seed: bool = False) -> Any:
    if model.training:
        model.eval()
    if other_seed:
        torch.manual_seed(torch.initial_seed() + 1)
    return model(*args, **kwargs)


def after_a_call(model: Any, args: Any, kwargs: Any, earlier: Any, driver: Any, options: Any) -> Any:
    if model.training:
        model.eval()
    driver(model, *earlier, **options)
    return model(*args, **kwargs)


def after_training(model: Any, args: Any, kwargs: Any, earlier: Any = None) -> Any:
    flags = {module: module.training and not model.training for module in model.modules()}
    model.train()
    if earlier is not None:
        # Running statistics are meant to change, and so is all else that is saved with the weights.
        saved = model.state_dict().keys()
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if name in saved}
        model(*earlier[0], **earlier[1])
        for name, buffer in buffers.items():
            model.get_buffer(name).data = buffer
    model.eval()
    for module in (module for module, was_training in flags.items() if was_training):
        module.training = True
    return model(*args, **kwargs)


# Saved state


def reloaded(model: Any) -> Any:
    import copy

    state = copy.deepcopy(model.state_dict())
    for tensor in [*model.parameters(), *(buffer for name, buffer in model.named_buffers() if name in state)]:
        if tensor.is_floating_point():
            tensor.data.copy_(torch.rand(tensor.shape))
    model.load_state_dict(state)
    return model


def rebuilt(model: Any, make_model: Any) -> Any:
    import copy

    torch.manual_seed(torch.initial_seed() + 1_000_003)  # so that what is drawn and never saved comes out otherwise
    fresh = make_model()
    if not isinstance(fresh, torch.nn.Module) or fresh is model:
        raise TypeError(f"make_model must return a new module, not this {type(fresh).__name__}")
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    for name, tensor in [*fresh.named_parameters(), *fresh.named_buffers()]:
        tensor.data = tensor.data.to(tensors.get(name, tensor))
    fresh.load_state_dict(copy.deepcopy(model.state_dict()))
    if fresh.training != model.training:
        fresh.train(model.training)
    flags = {name: module.training for name, module in model.named_modules()}
    for name, module in fresh.named_modules():
        module.training = flags.get(name, module.training)
    return fresh


# Gradients


def gradients(model: Any) -> Any:
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in weights.items()}


def accumulated(model: Any, args: Any, kwargs: Any, accumulate: Any, micro_batches: Any) -> Any:
    model.zero_grad()
    accumulate(model, [batch_args for batch_args, _ in micro_batches])
    return {"gradient": gradients(model)}


def weighted_sum(output: Any) -> Any:
    if not isinstance(output, torch.Tensor):  # the first tensor will do, and a later one may be a cache
        parts = output if isinstance(output, tuple | list) else getattr(output, "__dict__", {}).values()
        sums = map(weighted_sum, output.values() if isinstance(output, dict) else parts)
        return next((each for each in sums if each is not None), None)
    if not output.requires_grad:
        return None
    weights = torch.arange(1, 1 + output.numel(), device=output.device).remainder(997).sin().view(output.shape)
    return (output.real.nan_to_num(0, 0, 0) * weights).sum()


def trained(model: Any, args: Any, kwargs: Any, loss: Any, switch: Any, on: bool, train: bool) -> Any:
    from torch.utils.checkpoint import set_checkpoint_early_stop

    if train:
        model.train()
    switch(model, on)
    model.zero_grad()
    with set_checkpoint_early_stop(False):
        value = loss(model(*args, **kwargs))
        value.backward()
    return {"loss": value.detach(), "gradient": gradients(model), "buffer": dict(model.named_buffers())}


# Switches for checkpointing


def by_methods(model: Any, on: bool) -> None:
    if on:
        if not getattr(model, "is_gradient_checkpointing", False):
            model.gradient_checkpointing_enable()
    else:
        model.gradient_checkpointing_disable()


def by_setter(model: Any, on: bool) -> None:
    model.set_grad_checkpointing(on)


def by_flags(model: Any, on: bool) -> None:
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, bool) and name.endswith(("checkpoint", "checkpointing")):
                setattr(module, name, on)


def by_wrapping(model: Any, on: bool) -> None:
    import functools

    from torch.utils.checkpoint import checkpoint

    containers = torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential

    def blocks(module: Any) -> Any:
        for child in module.children():
            has_stack = not isinstance(module, containers) and any(isinstance(m, containers) for m in child.modules())
            if isinstance(child, containers) or has_stack:
                yield from blocks(child)
            elif list(child.parameters()):  # an activation may work in place, which no checkpoint allows
                yield child

    for block in (dict.fromkeys(blocks(model)) or [model]) if on else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
