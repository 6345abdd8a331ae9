"""Deals a dataset's batches to the workers in turn. One that has run out repeats a batch, which counts for nothing.

While every worker's copy of the dataset is the same, each loads its own batches. Otherwise worker 0 loads them all and
sends them, so an epoch is that of one copy, whatever the dataset does to its order.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from keras_dml.keras_patches.distribution.digests import digest
from keras_dml.keras_patches.fast_paths import core
from keras_dml.parallel import job
from keras_dml.runtime import native
from keras_dml.torch_compat import pytree

Batches = Iterator[tuple[Any, bool]]  # Each with whether it counts.


class PyShard(keras.utils.PyDataset):
    """Every `stride`th batch of a PyDataset. It holds no job, since it may go to a process that only loads data."""

    def __init__(self, whole: keras.utils.PyDataset) -> None:
        super().__init__(whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        self.whole = whole
        self.first = job.rank()
        self.stride = job.size()
        self._loaded: dict[int, Any] = {}

    @property
    def num_batches(self) -> int | None:
        count = self.whole.num_batches
        return count and max(len(range(self.first, count, self.stride)), 1)

    def _place(self, index: int) -> int:
        count = self.whole.num_batches
        return 0 if count is not None and count <= self.first else index * self.stride + self.first

    def __getitem__(self, index: int) -> Any:
        place = self._place(index)
        return self._loaded.pop(place) if place in self._loaded else self.whole[place]

    def load_first(self) -> Any:
        """The first batch, which is kept until it is asked for or the epoch ends."""
        self._loaded = {self._place(0): self[0]}
        return self._loaded[self._place(0)]

    def on_epoch_end(self) -> None:
        self._loaded = {}


def _steps(batches: int) -> int:
    return -(-batches // job.size())


def is_sharded(source: object) -> bool:
    """Whether this is a DataLoader that gives each worker its own part."""
    holders = source, getattr(source, "batch_sampler", None)
    return any(isinstance(getattr(each, "sampler", None), DistributedSampler) for each in holders)


class Lockstep:
    """Stands in for Keras's data adapter. All workers' iterators advance together, and end together.

    `agree` is given this worker's batch and whether it counts, and says whether any worker has one that does.
    """

    def __init__(self, adapter: Any, agree: Callable[[Any, bool], bool]) -> None:
        self._adapter = adapter
        self._agree = agree
        self._is_alone = False
        self._counts = job.gather("count their batches", adapter.num_batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    @property
    def num_batches(self) -> int | None:
        """The steps in one pass over the data."""
        return None if None in self._counts else max(self._counts)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """A block in which this worker looks at the data without the others."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def get_torch_dataloader(self) -> Iterable[Any]:
        return self._adapter.get_torch_dataloader() if self._is_alone else self._in_step(self._batches())

    def _in_step(self, batches: Batches) -> Iterator[Any]:
        batch = None
        while True:
            batch, counts = next(batches, (batch, False))
            if not self._agree(batch, counts):
                return
            if batch is None:
                raise ValueError(f"Worker {job.rank()} has no data at all. Give every worker at least one batch.")
            yield batch

    def _batches(self) -> Batches:
        return zip(self._adapter.get_torch_dataloader(), itertools.repeat(True))


class Dealt(Lockstep):
    """Gives each batch to one worker. An epoch has at most `limit` batches, over all the workers."""

    def __init__(self, adapter: Any, agree: Callable[[Any, bool], bool], source: Any, limit: int | None) -> None:
        super().__init__(adapter, agree)
        self._source = source
        self._shard = source if isinstance(source, PyShard) else None
        self._limit = limit
        self._left = limit
        self._total = job.gather("count their batches", self._count())[0]
        self._is_central = not self._can_index()  # Whether worker 0 loads for all.
        self._is_first_epoch = True
        self._own: DataLoader | None = None
        self._order = _ShardSampler()

    def _count(self) -> int | None:
        return (self._shard.whole if self._shard else self._adapter).num_batches

    def _can_index(self) -> bool:
        if isinstance(self._source, DataLoader):
            return self._source.batch_sampler is not None and not isinstance(self._source.dataset, IterableDataset)
        return self._shard is not None or isinstance(self._adapter, ArrayDataAdapter)

    @property
    def num_batches(self) -> int | None:
        if not self._total or not self._limit:
            return self._total and _steps(self._total)
        epochs, rest = divmod(self._total, self._limit)
        return epochs * _steps(self._limit) + _steps(rest)

    @property
    def steps_per_epoch(self) -> int | None:
        return self._limit and _steps(self._limit)

    def on_epoch_begin(self) -> None:
        if self._shard:
            self._shard.whole.on_epoch_begin()
        if not self._is_alone:
            was_central = self._is_central
            self._is_central = was_central or not self._are_copies_alike()
            if self._shard and (self._is_first_epoch or self._is_central != was_central):
                self._restart(self._shard)
            self._is_first_epoch = False
            self._left = self._limit
        if self._is_alone or not (self._is_central and job.rank()):
            self._adapter.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._adapter.on_epoch_end()
        if self._shard:
            self._shard.whole.on_epoch_end()

    def _restart(self, shard: PyShard) -> None:
        """Drop what Keras's threads have loaded ahead, as the order has changed since."""
        if self._is_central and not job.rank():
            shard.stride = 1
        if enqueuer := self._adapter.enqueuer:
            enqueuer.ready_queue.queue.clear()
            enqueuer.indices = itertools.count()  # Of an endless dataset. Others get theirs anew in each epoch.

    def _are_copies_alike(self) -> bool:
        if isinstance(self._adapter, ArrayDataAdapter):
            return not self._is_first_epoch or _is_shared(digest(self._adapter._inputs))
        if not self._shard:
            return _is_shared(digest(self._source.dataset))
        if not _is_shared(before := digest(self._shard.whole)):
            return False
        if not self._is_first_epoch or not self._count():
            return True
        # A dataset may also shuffle, or move a cursor, as it is read. One that ignores its index gives all one batch.
        batch = digest(self._shard.load_first())
        found = job.gather("compare their first batches", (batch, digest(self._shard.whole) == before))
        return len({each for each, _ in found}) == job.size() and all(is_unchanged for _, is_unchanged in found)

    def _turn(self) -> int:
        """How many batches the next step may have."""
        if self._left is None:
            return job.size()
        count = min(self._left, job.size())
        self._left -= count
        return count

    def _batches(self) -> Batches:
        """This worker's batches. A DataLoader's iterator is made at once, as in Keras, since that draws a seed."""
        if self._is_central:
            return self._loaded_by_first(iter(() if job.rank() else self._adapter.get_torch_dataloader()))
        return self._loaded_by_each(iter(self._own_loader()))

    def _loaded_by_each(self, stream: Iterator[Any]) -> Batches:
        count = self._count()
        own = zip(stream, itertools.repeat(count is None or job.rank() < count))
        ahead = None if self._is_central else next(own, None)
        batch = ahead and ahead[0]  # It is there to repeat, should the first step have no batch for this worker.
        position = 0
        while not self._is_central:  # The copies may part when an epoch ends before the data does.
            turn = self._turn()
            counts = False
            if (job.rank() - position) % job.size() < turn:
                batch, counts = ahead or next(own, (batch, False))
                ahead = None
            position += turn
            yield batch, counts
        yield from self._batches()

    def _own_loader(self) -> Iterable[Any]:
        loader = self._adapter.get_torch_dataloader()
        if self._shard:
            return loader
        if self._own is None:  # Persistent workers belong to it.
            self._own = copy.copy(loader)
            vars(self._own).update(batch_sampler=self._order, _iterator=None)
        self._order.whole = loader.batch_sampler
        return self._own

    def _loaded_by_first(self, stream: Iterator[Any]) -> Batches:
        while True:
            turn = list(itertools.islice(stream, self._turn()))
            hands = [(turn[at % len(turn)] if turn else None, at < len(turn)) for at in range(job.size())]
            parcel = job.scatter("deal batches", [None, *map(_packed, hands[1:])])
            yield _unpacked(*parcel) if parcel else hands[0]


def _packed(value: object) -> tuple[Any, bool]:
    """A batch to send, and whether to upload it. It has copies, since a view would be pickled with all its base."""
    copied = pytree.tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), value)
    return copied, pytree.tree_any(native.is_dml, value)


def _unpacked(value: object, uploads: bool) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(core.get_device()), value) if uploads else value


def _is_shared(value: int) -> bool:
    return len(set(job.gather("compare their datasets", value))) == 1


class _ShardSampler:
    """This worker's batches of indices. The order is worker 0's, as each has a generator of its own."""

    whole: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        own = list(self.whole)  # Every worker draws, so that generators with one seed stay alike.
        order = job.gather("shuffle", [] if job.rank() else own)[0]
        yield from order[job.rank() :: job.size()] or order[:1]
