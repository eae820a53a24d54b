"""This module has Hugging Face's `Trainer`, with its loop in this process and its model on a mesh.

The stock loop runs over a `RemoteModel` and a `RemoteOptimizer`. `training_step` only collects an
update's batches, and the optimizer's `step` has the procs compute their gradients and the update.
So callbacks come in their stock order, and what they change reaches the procs before it counts.
"""

import dataclasses
import functools
import math
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer_optimizer import is_optimizer_factory
from transformers.trainer_utils import number_of_arguments

from monarch._base.errors import UsageError
from monarch._base.say import say
from monarch._runtime.serialization import pickling
from monarch._training.tensor_tree import TensorTree
from monarch.actor import HostMesh, ProcMesh
from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.loss import labels_in
from monarch.parallel._batch.model_loss import ModelLoss
from monarch.parallel._controller.parallelize import parallelize
from monarch.parallel._controller.trainer import StrategyLike
from monarch.parallel._controller.trainer import Trainer as Parallel
from monarch.parallel._rank import commands
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._transformers import remote_optimizer as optimizers
from monarch.parallel._transformers.batches import batch_for_own_loss, batch_of
from monarch.parallel._transformers.first_batch import first_batch
from monarch.parallel._transformers.remote_loss import LossContext, TrainerAttributes
from monarch.parallel._transformers.remote_model import RETIRED, RemoteModel
from monarch.parallel._transformers.remote_step import RemoteStep
from monarch.parallel._transformers.stock_model import (
    RemoteGenerate,
    RemoteSavePretrained,
    WrappedModel,
    build_without_weights,
    store_model,
)
from monarch.parallel._transformers.synced_trainer import SyncedTrainer
from monarch.parallel._transformers.training_arguments import (
    refuse_arguments,
    refuse_overrides,
    strategy_for,
)
from monarch.parallel._transformers.versions import require_supported

require_supported("transformers")

__all__ = ["Trainer"]

# These are in a checkpoint's folder, in the place of optimizer.pt and scheduler.pt.
_STATE = "monarch"
_SCHEDULE = "monarch_schedule.pt"
_OWN_OPTIONS = {"optimizer", "scheduler", "loss", "compute_loss", "clip", "seed", "data"}


class Trainer(transformers.Trainer):
    """This `Trainer` trains on `procs` the model that `model_init` makes.

    It takes the stock arguments by name, but no `model`. `options` are for `parallelize`, such as
    `sample` and `memory_per_proc`. A batch size is that of all procs together.
    """

    #: Whether it takes a `model`. The subclass then calls `_take_over_model` once that is ready.
    _takes_model = False

    def __init__(
        self,
        *,
        procs: ProcMesh | HostMesh,
        model_init: Callable[..., nn.Module] | None = None,
        strategy: StrategyLike = "auto",
        args: transformers.TrainingArguments | None = None,
        options: Mapping[str, Any] | None = None,
        **stock: Any,
    ) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        if not self._takes_model and (stock.get("model") is not None or model_init is None):
            raise UsageError(
                "give model_init in the place of model, so that no process holds it all"
            )
        self.args = args
        others = {*vars(self)}
        self._procs = procs
        self._requested = strategy
        self._options = dict(options or {})
        self._refuse_settings()
        if taken := self._options.keys() & {*_OWN_OPTIONS, "checkpoint_dir"}:
            raise UsageError(f"options cannot have {min(taken)}, which is up to the Trainer")
        self._running: Parallel | None = None
        self._remote: RemoteModel = None  # type: ignore[assignment]
        # From `train` on, these are the optimizer here, what makes those of the procs, the names of
        # the parameters that none of them updates, and a checkpoint for the procs to load.
        self._optimizer: optimizers.RemoteOptimizer | None = None
        self._make_optimizer: optimizers.Maker | None = None
        self._not_optimized: list[str] = []
        self._checkpoint: str | None = None
        #: The batches of the update that is being collected.
        self._batches: list[Batch] = []
        self._was_interrupted = False
        #: If the procs run `compute_loss`: what that may use, and how it differs in this update.
        self._attributes: TrainerAttributes | None = None
        self._changes = b""
        self._has_ragged_sample = False
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        #: What the stock constructor has changed in the model, which is not the user's doing.
        self._own_edits: dict[str, Any] = {}
        self._own_names = vars(self).keys() - others | {"_own_names"}
        args._n_gpu = min(args.n_gpu, 1)  # or this host's GPUs would multiply the batch
        super().__init__(model_init=model_init, args=args, **stock)  # type: ignore[arg-type]
        self.accelerator.device_placement = False
        if self._remote:
            self._own_edits = self._remote.edits()

    @property
    def parallel(self) -> Parallel:
        """Gives the trainer that has the weights, for `plan`, `generate`, `switch` and so on."""
        return SyncedTrainer(self._started(), self._send_edits, self._remote.tensors.invalidate)

    def close(self) -> None:
        """Frees the procs' memory. The procs live on."""
        if self._running is not None:
            self._running.close()

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("hyperparameter_search cannot be used: make a Trainer for each trial")

    def _refuse_settings(self) -> None:
        refuse_overrides(self, Trainer)
        refuse_arguments(self.args)
        strategy_for(self.args, self._requested)

    # The model

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Makes a new model, which the stock code asks for at the start and in each `train`."""
        self._refuse_settings()
        init: Any = self.model_init
        build = functools.partial(init, *[trial] * number_of_arguments(init))  # type: ignore[no-untyped-call]
        pickled = pickling.dumps(build)
        self._seed = self.args.seed
        model = build_without_weights(
            build, self._seed, self._remote.model if self._remote else None
        )
        remote = self._make_remote(model, pickled)
        if self._remote:
            if not self._was_interrupted:
                self._refuse_lost_edits(remote)
            self._remote.retire()
            self.close()
        self._remote = remote
        self._running = self._optimizer = self._attributes = None
        return model  # type: ignore[no-any-return]

    def _take_over_model(self) -> None:
        """Moves the weights of `model` to a file, from which each proc reads its shards."""
        model: Any = self.model
        self._seed = self.args.seed
        pickled = store_model(model, self._new_file())
        self.close()
        self._remote = self._make_remote(model, pickled)
        self._running = None

    def _make_remote(self, model: Any, pickled_build: bytes) -> RemoteModel:
        if self.args.activation_checkpointing:  # the plan does that
            model.activation_checkpointing_enable = _do_nothing
        if getattr(self.args, "predict_with_generate", False):
            model.generate = RemoteGenerate(model, self._generate)
        model.save_pretrained = RemoteSavePretrained(model, self._save_pretrained)
        return RemoteModel(model, pickled_build, self._on_ranks)

    def _new_file(self) -> Path:
        """Returns a path that all hosts see, whose file lasts as long as this object does."""
        if self._scratch is None:
            folder = Path(self.args.output_dir or ".").resolve()
            folder.mkdir(parents=True, exist_ok=True)
            # A push to the Hub leaves out what begins with an underscore.
            self._scratch = tempfile.TemporaryDirectory(prefix="_monarch-", dir=folder)
        return Path(self._scratch.name, f"{uuid.uuid4().hex}.pt")

    def _refuse_lost_edits(self, new: RemoteModel) -> None:
        """Raises if the user has changed the model that `new` replaces, to no effect.

        Edits that were sent to a model that has been trained have had their effect.
        """
        self._require_own_model()
        edits = self._remote.edits() | ({} if self._optimizer else self._remote.history)
        for name, subject in edits.items():
            if not (name in self._own_edits or _is_mode(name) or new.has(subject)):
                raise UsageError(
                    f"{name} has been changed, but train() makes a new model with model_init, as "
                    "the stock one does. Change it there, or in a callback's on_train_begin"
                )

    def _require_own_model(self) -> None:
        if self.model is not self._remote.model:
            raise UsageError(
                "trainer.model has been replaced, but the procs run what model_init gives"
            )

    def _send_edits(self) -> None:
        self._require_own_model()
        if not self._batches:
            self._remote.send()
        elif edits := [name for name in self._remote.edits() if not _is_mode(name)]:
            raise UsageError(
                f"{min(edits)} has changed in the middle of an update, whose batches the procs "
                "take together. Change it in on_step_begin or on_step_end"
            )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        pass

    def _prepare_input(self, data: Any) -> Any:
        return data

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> nn.Module:
        return WrappedModel(self._remote, self._forward)

    # The procs

    def _started(self, sample: Mapping[str, Any] | None = None) -> Parallel:
        """Starts the procs' trainer when it is first needed, usually with a batch at hand."""
        if self._running is None:
            self._running = self._start(sample)
        return self._running

    def _start(self, sample: Mapping[str, Any] | None) -> Parallel:
        self._refuse_settings()
        options = {"device": "cpu" if self.args.use_cpu else "auto", **self._options}
        inputs = dict(options.get("sample") or sample or first_batch(self))
        batch = batch_of(inputs, self._config)
        if self._optimizer and (self._has_own_loss() or labels_in(inputs) is None):
            self._attributes = TrainerAttributes(self, self._own_names, self._new_file)
            options["compute_loss"] = ModelLoss(self._attributes.loss, is_additive=True)
            self._changes = self._attributes.changes()
            batch = self._for_own_loss(inputs, self._count_items(inputs), 1, "")
        self._has_ragged_sample = bool(batch.whole)
        per_update = self.args.gradient_accumulation_steps
        options["sample"] = dataclasses.replace(batch, whole=per_update if batch.whole else 0)
        strategy = strategy_for(self.args, self._requested, self._config)
        options |= {"strategy": strategy, "seed": self._seed}
        start = functools.partial(parallelize, self._remote.builder(), self._procs, **options)
        if not (self._optimizer and self._make_optimizer):
            return start()

        def for_training(not_optimized: list[str]) -> Parallel:
            assert self._make_optimizer
            running = start(
                optimizer=optimizers.for_procs(self._make_optimizer, not_optimized), clip=clip
            )
            try:
                if self._checkpoint is not None:
                    running.load(Path(self._checkpoint, _STATE), resume=False).get()
                if batch.whole:
                    _note_idle_ranks(running.plan.strategy, per_update)
            except BaseException:
                running.close()
                raise
            return running

        self._first_clip = clip = self._clip()
        try:
            return for_training(self._not_optimized)
        except UsageError:
            if not (self._not_optimized and self._checkpoint):
                raise
            return for_training([])  # the checkpoint is of a run that had no gradients for those

    def _on_ranks(self, function: Callable[[TrainingEngine], Any]) -> list[Any]:
        return self._started()._apply(function).get()

    # Training

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_settings()  # before the stock one applies any of them to this process
        try:
            return super().train(*args, **kwargs)
        finally:
            self._drop_batches()

    def _drop_batches(self) -> None:
        self._batches = []
        self._remote.tensors.have_gradients = False

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        create: Any = functools.partial(self._create_optimizers, self.create_optimizer)
        if self._takes_model and self._optimizer and self._running:
            create = self.create_optimizer  # the model and its optimizer go on
            if checkpoint:
                self.parallel.load(Path(checkpoint, _STATE), resume=False).get()
        elif self._takes_model and self._running:  # they were started without an optimizer
            if all(map(_is_mode, self._remote.history)):
                self.close()
                self._running = None
            else:
                self._take_over_model()
        self._checkpoint = checkpoint
        self._own_edits = {}
        self._was_interrupted = True  # until `_finalize_training`
        with mock.patch.object(self, "create_optimizer", create):
            return super()._prepare_for_training(max_steps, loader, checkpoint)  # type: ignore[no-untyped-call]

    def _create_optimizers(self, create: Any) -> None:
        """Makes the optimizer here, and a function that makes those of the procs in that way."""
        model: Any = self.model
        with self._remote.tensors.without_values():
            kind = None
            if getattr(create, "__func__", None) is transformers.Trainer.create_optimizer:
                given = self.optimizer_cls_and_kwargs
                kind, _ = given or self.get_optimizer_cls_and_kwargs(self.args, model)
            if kind and not is_optimizer_factory(kind):
                self._make_optimizer = optimizers.record_construction(kind, create)
            else:
                self._make_optimizer = optimizers.record_method(self, create)
        assert self.optimizer
        self._remote.keep_frozen()
        groups = self.optimizer.param_groups
        members = {each for group in groups for each in group["params"]}
        parameters = model.named_parameters()
        self._not_optimized = [
            n for n, each in parameters if each.requires_grad and each not in members
        ]
        self._optimizer = optimizers.RemoteOptimizer(self.optimizer, self._update)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Only collects the batch, and returns 0. `_update` adds its loss later."""
        model.train()
        inputs = self._prepare_inputs(inputs)
        self._started(inputs)
        self._send_edits()
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            takes_count = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_scaled = takes_count or self.compute_loss_func is not None
        weight = 1 if is_scaled else 1 / self.current_gradient_accumulation_steps
        if self._attributes:
            if not self._batches:
                self._changes = self._attributes.changes()
            prefix = f"{len(self._batches)}/"
            batch = self._for_own_loss(inputs, num_items_in_batch, weight, prefix)
        elif self._has_own_loss():
            raise UsageError("the loss has been replaced in training. Do that before train()")
        else:
            batch = batch_of(self._with_count(inputs, num_items_in_batch), self._config)
            batch = batch.as_whole() if self._has_ragged_sample else batch
            batch.weight = weight
        self._batches.append(batch)
        self._remote.tensors.have_gradients = True
        return torch.zeros((), device=self.args.device)

    def _with_count(self, inputs: Mapping[str, Any], count: Any) -> dict[str, Any]:
        takes_count = self.model_accepts_loss_kwargs and count is not None
        return {**inputs, "num_items_in_batch": float(count)} if takes_count else {**inputs}

    def _count_items(self, inputs: Mapping[str, Any]) -> Any:
        return self._get_num_items_in_batch([inputs], self.args.device)

    @property
    def _config(self) -> Any:
        return getattr(self.model, "config", None)

    def _clip(self) -> float:
        """Returns a limit even if there is to be none, since the norm is logged all the same."""
        return self.args.max_grad_norm if self.args.max_grad_norm > 0 else sys.float_info.max

    def _clip_grad_norm(self, model: Any) -> None:
        pass

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        """Returns a tensor that `_update` fills with the norm before that is logged."""
        self._norm = torch.tensor(math.nan, dtype=torch.float64, device="cpu")
        return self._norm

    def _update(self) -> None:
        """Is the optimizer's `step`. It has the procs train on the batches that were collected."""
        assert self._optimizer and self._running
        if not self._batches:
            return  # without gradients, a step changes nothing
        self._refuse_settings()
        self._send_edits()
        step = RemoteStep(
            self._batches, self._clip(), self._remote.frozen(), self._optimizer.edits()
        )
        if self._options.get("replicas") and (step.frozen or step.clip != self._first_clip):
            raise UsageError(
                "with replicas, frozen weights and max_grad_norm cannot change in training"
            )
        self._batches = []
        result = step.run(self._running)
        self._optimizer.adopt(result.groups)
        self._remote.receive(result.changes)
        self._norm.fill_(result.gradient_norm)
        for number in range(len(step.batches) if self._attributes else 0):
            self._receive(result.metrics, f"{number}/", "train")
        if math.isfinite(result.loss) or not self.args.logging_nan_inf_filter:
            self._tr_loss += result.loss
            return
        # For a loss that is not finite, the stock loop counts the mean since the last log.
        for _ in step.batches:
            unlogged = self.state.global_step - self._globalstep_last_logged
            self._tr_loss += self._tr_loss / (1 + unlogged)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._started()  # even if no step was left
        self._drop_batches()
        result = super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._send_edits()
        self._was_interrupted = False
        return result

    # A loss other than the model's own

    def _has_own_loss(self) -> bool:
        is_stock = getattr(self.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
        return bool(self.compute_loss_func or self.label_smoother) or not is_stock

    def _for_own_loss(
        self, inputs: Mapping[str, Any], count: Any, weight: float, prefix: str
    ) -> Batch:
        context = LossContext(
            self._changes, None if count is None else float(count), weight, prefix
        )
        return batch_for_own_loss(inputs, self._rows_of(inputs), context, self._config)

    def _rows_of(self, inputs: Mapping[str, Any]) -> tuple[Mapping[str, Any], Tensor] | None:
        """Returns the inputs as rows, with each one's share, if the loss is known to split."""
        return None

    def _loss_on_rank(self, model: nn.Module, inputs: Any, count: Any, share: Tensor) -> Any:
        """Runs on a rank's copy of this object. Returns these rows' loss, and metrics."""
        return self.compute_loss(model, inputs, num_items_in_batch=count), {}

    def _receive(self, metrics: Mapping[str, float], prefix: str, mode: str) -> None:
        """Takes one batch's metrics, among which is what its loss has given to `self.log`."""
        own = {k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix)}
        logged = {k.removeprefix("log/"): own.pop(k) for k in [*own] if k.startswith("log/")}
        self._take_metrics(own, mode)
        if logged:
            self.log(logged)

    def _take_metrics(self, metrics: dict[str, float], mode: str) -> None:
        """Takes what `_loss_on_rank` has given for one batch."""

    def _evaluate_on_procs(self, inputs: Mapping[str, Any], count: Any) -> Tensor:
        assert self._attributes
        self._changes = self._attributes.changes()
        command = commands.Evaluate(self._for_own_loss(inputs, count, 1, ""))
        loss, metrics = self.parallel._infer(command, lambda results: results[0]).get()
        self._receive(metrics, "", "eval")
        return torch.tensor(loss)

    # Evaluation

    def prediction_step(
        self,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: Any = None,
        **generation: Any,
    ) -> Any:
        labels = [inputs.get(name) for name in self.label_names]
        has_labels = labels and all(each is not None for each in labels)
        procs_have_loss = self._attributes or not self._has_own_loss()
        if not (prediction_loss_only and has_labels and procs_have_loss):
            arguments = model, inputs, prediction_loss_only, ignore_keys
            return super().prediction_step(*arguments, **generation)
        inputs = self._prepare_inputs(inputs)
        count = self._count_items(inputs)
        parallel = self._for_inference(inputs)
        if self._attributes:
            return self._evaluate_on_procs(inputs, count), None, None
        command = commands.Evaluate(batch_of(self._with_count(inputs, count), self._config))
        loss = parallel._infer(command, lambda results: results[0].loss)
        return torch.tensor(loss.get()), None, None  # and no logits come here

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.parallel.generate(*args, **kwargs).get()

    def _forward(self, num_items_in_batch: Any = None, **inputs: Any) -> Any:
        batch = batch_of(self._with_count(inputs, num_items_in_batch), self._config)
        call = self._for_inference(inputs)._forward(batch)
        result = TensorTree.of(call.get())
        # Its tensors go on to NumPy, which has no bfloat16.
        return result.map(lambda t: t.float() if t.dtype is torch.bfloat16 else t).open()

    def _for_inference(self, inputs: Mapping[str, Any]) -> Parallel:
        self._started(None if self._optimizer else inputs)
        return self.parallel

    # Files

    def _save_pretrained(self, model: Any, folder: Any, options: dict[str, Any]) -> None:
        if model is not self._remote.model:
            raise UsageError(RETIRED)
        self.parallel.save_pretrained(folder, **options).get()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self._optimizer and self.lr_scheduler
        self.parallel.save(Path(output_dir, _STATE)).get()
        states = self._optimizer.state_dict(), self.lr_scheduler.state_dict()
        torch.save(states, Path(output_dir, _SCHEDULE))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Only checks the checkpoint, which the procs load once they have an optimizer."""
        if not Path(resume_from_checkpoint, _SCHEDULE).is_file():
            raise UsageError(
                f"resume_from_checkpoint needs a whole checkpoint of this Trainer, which "
                f"{resume_from_checkpoint} is not. To start from its weights, load it in model_init"
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert self._optimizer and self.lr_scheduler and checkpoint
        optimizer, schedule = torch.load(Path(checkpoint, _SCHEDULE), weights_only=True)
        self._optimizer.adopt(optimizer["param_groups"])
        self._optimizer.forget()
        self.lr_scheduler.load_state_dict(schedule)

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint
        self.parallel.load(Path(self.state.best_model_checkpoint, _STATE), resume=False).get()


def _note_idle_ranks(strategy: Any, per_update: int) -> None:
    if per_update % (ranks := strategy.data * strategy.shard * strategy.expert):
        say(
            f"each batch goes whole to one of {ranks} data ranks, so some are idle. Make "
            f"gradient_accumulation_steps a multiple of {ranks}",
            prefix="monarch.parallel",
        )


def _is_mode(name: str) -> bool:
    """Returns whether it names a module's mode, which the loops set before each batch."""
    return name.endswith(".training")


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
