"""The rules by which a function is recorded: its `jit_compile`, and what steps, direct calls and `jit` differ in."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

from keras_dml import environment, layout, torch_compat
from keras_dml.compiler.record import backward
from keras_dml.jit import framework, guards
from keras_dml.jit.guards import Snapshot
from keras_dml.jit.signatures import Arguments, Unrecordable
from keras_dml.jit.user_code.trace import Trace

Mode = bool | Literal["auto"]  # A value of `jit_compile`.
VARIABLE = "KERAS_DML_RECORD"
DEBUGGED = "a debugger or a coverage tool is following its code; run without that"
TURNED_OFF = f"jit_compile=False, run_eagerly or {VARIABLE} has asked for that"


def effective_mode(own: Mode) -> Mode:
    """What a function's `jit_compile` comes to under the environment variable. False is always obeyed."""
    text = environment.read(VARIABLE)
    if (chosen := environment.truth(text)) is None and text.lower() not in ("", "auto"):
        raise ValueError(f"{VARIABLE} must be 'auto', 'on' or 'off', not {text!r}.")
    return own if chosen is None or not own else chosen


@dataclasses.dataclass(frozen=True)
class Policy:
    """Says which calls of a function may be recorded, and how closely the user's code is guarded."""

    is_call: bool  # Whether the user calls it, with arguments and keywords, and may differentiate its results.
    waits_until_hot: bool = False  # Whether nothing says that it will be called many times.
    guards_only_models: bool = False  # Whether the user's code is followed only to find the models that it uses.
    unrecordable: str = ""  # What to report of data that a recording cannot take, if anything.
    is_torchs: bool = False  # Whether it is under `torch.compile`, and so has no `jit_compile`, and maybe no Keras.
    mode: Mode = False

    @property
    def or_else(self) -> str:
        """The remedy for code with effects."""
        if self.is_torchs:
            return "; move that out of the compiled function"
        return "; compile with jit_compile=True if that can be left out of most steps"

    @property
    def keep_it(self) -> str:
        """The remedy for state that changes."""
        return f"; keep what changes in a {'tensor, and write that in place' if self.is_torchs else 'Keras variable'}"

    def refusal_key(self, arguments: Arguments) -> int:
        """What a refusal counts against. A compiled function serves unlike calls, such as a prompt and a token."""
        return hash(arguments.signature) if self.is_torchs else 0

    @property
    def traces_again(self) -> bool:
        """Whether its Python may run in place of a replay. Only that of a step under "auto" has no effects."""
        return self.mode == "auto" and not self.is_call

    def arguments(self, data: object) -> Arguments:
        """The data of a call as a recording takes it. It raises `Unrecordable` if none can."""
        if not self.is_call:
            return Arguments(data, is_call=False)
        arguments = Arguments(data, is_call=True)
        require_replayable_call(arguments)
        return arguments

    def follows(self, snapshot: Snapshot) -> bool:
        """Whether the user's code has to be followed, line by line."""
        return self.guards_only_models or self.is_torchs or (self.mode == "auto" and bool(snapshot.user_code))

    def obstacle(self, snapshot: Snapshot) -> str | None:
        """Why a function with this state may not be recorded, if there is a reason."""
        if snapshot.off_device:
            return "some of its variables are not on the adapter; move the model there, in dtypes that it holds"
        if snapshot.obstacle:
            return f"{snapshot.obstacle}; keep that outside the model"
        if snapshot.host_bytes > guards.MAX_HOST_BYTES and self.mode == "auto":
            remedy = "use keras_dml.jit" if self.is_torchs else "compile with jit_compile=True"
            return f"it holds large arrays on the host; {remedy} if they do not change"
        if self.follows(snapshot) and not Trace.is_possible():
            return DEBUGGED
        if not framework.current.supports_jit(snapshot.layers):
            return "one of its layers does not support jit_compile; move that layer into the data pipeline"
        return None


STEP = Policy(
    is_call=False,
    unrecordable="its batches hold more than dense tensors of numbers; convert them to those in the data pipeline",
)
DIRECT_CALL = Policy(is_call=True, waits_until_hot=True)
JIT = Policy(
    is_call=True,
    guards_only_models=True,
    unrecordable="its arguments are over 256 MiB, or hold more than plain tensors, numbers, strings and models; "
    "pass smaller batches, as plain tensors",
)
COMPILE = Policy(
    is_call=True,
    waits_until_hot=True,
    is_torchs=True,
    unrecordable="it runs under a checkpoint, or its arguments are over 256 MiB, or hold arrays, or tensors that are "
    "empty or not plain ones on one adapter; pass small batches, on the adapter",
    mode="auto",
)


def require_replayable_call(arguments: Arguments) -> None:
    if torch.is_grad_enabled() and torch_compat.has_saved_tensor_hooks():
        raise Unrecordable  # A checkpoint counts on the same tensors twice.
    if sum(map(_bytes_copied, arguments.tensors)) > backward.MOST_KEPT:
        raise Unrecordable


def _bytes_copied(x: Tensor) -> int:
    """The size of the copy that a command list makes of an input, gaps included."""
    return x.nbytes if x.is_contiguous() else layout.span(x.shape, x.stride()) * x.element_size()
