"""This module maps Hugging Face's `TrainingArguments` to a strategy, or refuses them."""

import dataclasses
from typing import Any

from monarch._base.errors import UsageError
from monarch.parallel._controller.trainer import StrategyLike, checked_strategy
from monarch.parallel._plan import Plan
from monarch.parallel._strategy import Strategy

_OPTIMIZERS = "adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd"
# In these two tables, a key has the names that share a reason, with spaces between them.
_REFUSED_ARGUMENTS = {
    "deepspeed fsdp parallelism_config": "strategy says how the model is split",
    "fp16 fp16_full_eval bf16_full_eval": "the only mixed precision is bf16",
    "auto_find_batch_size": "the plan chooses micro-batches that fit",
    "debug full_determinism neftune_noise_alpha tf32 torch_compile_mode use_liger_kernel": (
        "it would not reach the procs. Set it up in model_init"
    ),
}
_REFUSED_METHODS = {
    "training_step compute_loss_context_manager autocast_smart_context_manager": (
        "the procs run the passes. Override compute_loss"
    ),
    "_clip_grad_norm _get_grad_norm": "the procs have the gradients, and clip to max_grad_norm",
    "_wrap_model call_model_init": "the procs run what model_init gives",
}


def strategy_for(args: Any, given: StrategyLike, config: Any = None) -> StrategyLike:
    """Returns the strategy with the precision, recomputation and compiling that `args` ask for."""
    requested = checked_strategy(given)
    wanted: dict[str, tuple[Any, str, Any]] = {
        "bf16": (args.mixed_precision == "bf16", "precision", "bfloat16"),
        "activation_checkpointing": (args.activation_checkpointing, "recompute", True),
        "torch_compile": (args.torch_compile, "compile", True),
    }
    for name, (is_on, field, value) in wanted.items():
        if is_on and isinstance(requested, Strategy):
            if field == "recompute" and requested.recompute is False:
                raise UsageError(f"{name} is on, but the strategy has recompute=False")
            requested = dataclasses.replace(
                requested, **{field: getattr(requested, field) or value}
            )
        elif is_on and isinstance(requested, Plan) and not getattr(requested.strategy, field):
            raise UsageError(f"{name} is on, but the plan was not made with {field}={value!r}")
    if getattr(args, "predict_with_generate", False) and getattr(
        config, "is_encoder_decoder", False
    ):
        return _without_stages(requested)
    return requested


def _without_stages(requested: Strategy | Plan) -> Strategy | Plan:
    strategy = requested.strategy if isinstance(requested, Plan) else requested
    if strategy.pipeline not in (None, 1):
        raise UsageError("with predict_with_generate, an encoder-decoder cannot have a pipeline")
    return (
        requested
        if isinstance(requested, Plan)
        else dataclasses.replace(strategy, pipeline=1, interleave=1)
    )


def refuse_overrides(trainer: Any, base: type) -> None:
    """Raises if a subclass of `base`, or the object, replaces a method whose work the procs do."""
    owners = {
        each.__name__: each
        for each in type(trainer).__mro__
        if each not in base.__mro__ and each is not getattr(trainer, "_stock", None)
    }
    for owner_name, owner in (owners | {"trainer": trainer}).items():
        for names, reason in _REFUSED_METHODS.items():
            for name in vars(owner).keys() & names.split():
                raise UsageError(f"{owner_name}.{name} would never train the model: {reason}")
    if getattr(trainer, "neftune_noise_alpha", None):
        raise UsageError("neftune_noise_alpha cannot be used: it would not reach the procs")


def refuse_arguments(args: Any) -> None:
    for names, reason in _REFUSED_ARGUMENTS.items():
        for name in names.split():
            if getattr(args, name, None):
                raise UsageError(f"{name} cannot be used: {reason}")
    if args.mixed_precision not in ("no", "bf16"):
        raise UsageError(
            f"ACCELERATE_MIXED_PRECISION must be no or bf16, not {args.mixed_precision}"
        )
    if args.optim not in _OPTIMIZERS:
        raise UsageError(
            f"optim must be one of {', '.join(_OPTIMIZERS)}. Give any other of torch's kind as "
            "optimizer_cls_and_kwargs"
        )
    if args.torch_compile_backend not in (None, "inductor"):
        raise UsageError(
            "torch_compile_backend must be inductor: compile for any other in model_init"
        )
    if {*(args.activation_checkpointing_kwargs or ())} - {"use_reentrant"}:
        raise UsageError(
            "activation_checkpointing_kwargs cannot be used: whole blocks are recomputed"
        )
    if args.save_only_model and args.load_best_model_at_end:
        raise UsageError(
            "load_best_model_at_end needs whole checkpoints, and so no save_only_model"
        )
    if args.world_size > 1:
        raise UsageError(
            "this Trainer runs in one process, not under torchrun: procs are its ranks"
        )
