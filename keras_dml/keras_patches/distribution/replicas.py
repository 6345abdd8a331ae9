"""Keeps the workers' copies of a model alike: their weights, and the state that their layers write."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import torch
from keras.src.backend.common import global_state
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.keras_patches.fast_paths import core
from keras_dml.keras_patches.models.parts import Parts
from keras_dml.parallel import buckets, job

_SEED_STRIDE = 0x3C6EF35F  # Layers often have seeds 1, 2 and 3, so adding the rank would give them each other's masks.
_BATCH_NORMS = (keras.layers.BatchNormalization, torch_compat.BatchNorm)


def _seed(generator: keras.random.SeedGenerator) -> list[int]:
    return core.convert_to_numpy(generator.state.value).tolist()


def copy_from_first(model: keras.Model) -> None:
    """Give all the workers worker 0's weights, optimizers and epoch, and each its own random numbers."""
    parts = Parts(model)
    generators = parts.of(keras.random.SeedGenerator)
    optimizers = parts.of(keras.Optimizer)
    are_built = job.gather(f"start {len(optimizers)} optimizers", [each.built for each in optimizers])[0]
    for optimizer, is_built in zip(optimizers, are_built, strict=True):
        if is_built and not optimizer.built and optimizer is model.optimizer:
            optimizer.build(model.trainable_variables)
    copy_weights(model, [x for each in optimizers for x in each.variables])
    own = getattr(model, "_initial_epoch", None), [*map(_seed, generators)]
    model._initial_epoch, seeds = job.gather("start training", own)[0]
    if shared := global_state.get_global_attribute("global_seed_generator"):
        generators = [*generators, shared]
        seeds = [*seeds, _seed(shared)]
    for generator, (seed, counter) in zip(generators, seeds, strict=True) if job.rank() else ():
        state = np.array([(seed + job.rank() * _SEED_STRIDE) % 2**31, counter])
        generator.state.assign(state.astype(generator.state.dtype))


def copy_weights(model: keras.Model, others: Sequence[keras.Variable] = ()) -> None:
    """Give all the workers worker 0's weights and torch buffers."""
    tensors = [x.value for x in (*model.weights, *others)]
    job.gather(f"start a model of {len(tensors)} variables and {sum(x.numel() for x in tensors)} numbers", None)
    buckets.broadcast(tensors)
    _merge([slot for slot in _slots(model) if slot.is_buffer], [1.0] + [0.0] * (job.size() - 1), {})


class _Slot(NamedTuple):
    """Where a layer keeps one tensor of state. It may put another tensor there."""

    holder: dict[str, Any]
    name: str
    aggregation: str
    is_buffer: bool
    is_statistic: bool  # A batch norm's.

    @property
    def tensor(self) -> Tensor:
        x = self.holder.get(self.name)
        return _NOTHING if x is None or torch.nn.parameter.is_lazy(x) else x


_NOTHING = torch.empty(0, device="cpu")


def _slots(model: keras.Model) -> list[_Slot]:
    """The variables that were made as non-trainable, and the buffers of torch modules."""
    slots = []
    for module in Parts(model).of(torch.nn.Module):
        is_norm = isinstance(module, _BATCH_NORMS)
        variables = getattr(module, "_non_trainable_variables", ())
        slots += [_Slot(vars(x), "_value", x.aggregation, False, is_norm) for x in variables]
        buffers = torch_compat.own_buffers(module)
        slots += [_Slot(buffers, name, "none", True, is_norm) for name in buffers]
    return list({(id(slot.holder), slot.name): slot for slot in slots}.values())


def _on_host(slot: _Slot) -> Tensor:
    return slot.tensor.detach().to("cpu", copy=True)


def _merge(slots: Sequence[_Slot], shares: Sequence[float], before: dict[int, Tensor]) -> None:
    """Give every worker one value for each slot. `before` has the last one, by the slot's id, where it is needed."""
    own = [*map(_on_host, slots)] if shares[job.rank()] else []
    messages = job.gather(f"merge {len(slots)} tensors of state", own)
    weights = [share for share in shares if share]
    for slot, *values in zip(slots, *(x for x, share in zip(messages, shares, strict=True) if share), strict=True):
        if all(x.shape == slot.tensor.shape for x in values):  # Otherwise it is a cache that depends on the batch.
            merged = _merged(slot.aggregation, values, weights, before.get(id(slot)))
            if not own or merged is not values[0] or not all(torch.equal(x, merged) for x in values):
                slot.tensor.detach().copy_(merged)


def _merged(aggregation: str, values: list[Tensor], weights: list[float], before: Tensor | None) -> Tensor:
    first = values[0]
    if aggregation == "only_first_replica":
        return first
    if before is not None and before.shape == first.shape:
        if first.dtype is torch.bool:
            return before ^ (torch.stack(values) != before).any(0)
        return sum((x - before for x in values[1:]), first)
    if all(torch.equal(x, first) for x in values) or not (first.is_floating_point() or first.is_complex()):
        return first
    wide = torch.promote_types(first.dtype, torch.float64)
    return torch.stack([x.to(wide) * weight for x, weight in zip(values, weights, strict=True)]).sum(0).to(first.dtype)


class State:
    """What a model's layers write in its steps, such as moving averages, counters and flags.

    It is merged after each step that writes it. A batch norm's statistics can wait while the workers' shares are equal:
    there are many, training does not read them, and their update commutes with the mean.
    """

    def __init__(self, model: keras.Model, trains: bool) -> None:
        self._model = model
        slots = _slots(model)
        self._statistics = [slot for slot in slots if slot.is_statistic and trains]
        self._others = [slot for slot in slots if not slot.is_statistic]
        self._marks: dict[int, tuple[Tensor, int]] = {}
        self._before: dict[int, Tensor] = {}
        self._frozen = [_Slot(vars(x), "_value", "none", False, False) for x in model.non_trainable_weights]
        self._written(self._frozen)

    def _written(self, slots: Iterable[_Slot]) -> set[int]:
        """The places of the slots that have been written since they were last looked at."""
        found = set()
        for at, slot in enumerate(slots):
            x = slot.tensor
            last, last_version = self._marks.get(id(slot), (None, 0))
            if x is not last or torch_compat.version_of(x) != last_version:
                self._marks[id(slot)] = x, torch_compat.version_of(x)
                found.add(at)
        return found

    def _written_anywhere(self, slots: Sequence[_Slot]) -> list[_Slot]:
        found = job.gather(f"compare {len(slots)} tensors of state", self._written(slots)) if slots else []
        return [slots[at] for at in sorted(set().union(*found))]

    def begin_step(self, shares: list[float]) -> None:
        if self._statistics and len(set(shares)) > 1:
            _merge(self._statistics, _equal_shares(), {})
        for at in self._written(self._others):
            if (slot := self._others[at]).aggregation == "sum" or slot.tensor.dtype is torch.bool:
                self._before[id(slot)] = _on_host(slot)

    def end_step(self, shares: list[float], is_last: bool = False) -> None:
        statistics = self._statistics if is_last or len(set(shares)) > 1 else []
        if due := self._written_anywhere(self._others) + statistics:
            _merge(due, shares, self._before)
            for slot in due:
                self._marks.pop(id(slot), None)

    def end_epoch(self) -> None:
        """Make all state equal. A write through `data` goes unseen, and two kinds of GPU round differently."""
        _merge([slot for slot in _slots(self._model) if slot.is_statistic or slot.is_buffer], _equal_shares(), {})
        written = [slot.tensor for slot in self._written_anywhere(self._frozen)]
        buckets.broadcast([x.value for x in self._model.trainable_weights] + written)


def _equal_shares() -> list[float]:
    return [1 / job.size()] * job.size()
