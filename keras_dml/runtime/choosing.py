"""Turns what a user typed into an adapter's index."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, SupportsIndex, TypeAlias

from keras_dml import environment, reporting
from keras_dml.engines.base import DeviceError
from keras_dml.runtime import adapters
from keras_dml.runtime.adapters import Adapter

if TYPE_CHECKING:
    import torch

Choice: TypeAlias = "SupportsIndex | str | Adapter | torch.device"

_FORMS = "an index, part of an adapter's name, 'auto', 'software' or 'cpu'"
_CPU = re.compile(r"/?(?:device:)?cpu(?::0)?")
_ADAPTER = re.compile(r"/?(?:device:)?(?:gpu|dml|directml|privateuseone)(?:\s*:\s*(?P<index>.*))?")
_INTEGER = re.compile(r"[+-]?[0-9]+")


def normalize(choice: Choice) -> str:
    """The choice as lower-case text, without quotes or outer spaces."""
    torch = sys.modules.get("torch")
    if isinstance(choice, str) or (torch and isinstance(choice, torch.device)):
        return environment.unquote(str(choice)).lower()
    if isinstance(choice, Adapter):
        return f"gpu:{choice.index}"
    if isinstance(choice, SupportsIndex) and not isinstance(choice, bool):
        return f"gpu:{operator.index(choice)}"
    raise TypeError(f"A device is {_FORMS}, not {choice!r}.")


def is_cpu(text: str) -> bool:
    return _CPU.fullmatch(text) is not None


def is_adapter(text: str) -> bool:
    """Whether it has the form of "gpu", "gpu:1", "dml:1" or "privateuseone:1"."""
    return _ADAPTER.fullmatch(text) is not None


def resolve(text: str, current: int | None) -> int | None:
    """The index that normalized text names, or None for the CPU. A bare "gpu" is `current`, or else the best."""
    if not text:
        raise DeviceError(f"The device is empty. Give {_FORMS}.")
    if is_cpu(text):
        return None
    if text == "software":
        adapters.load_software()
    names = adapters.require()
    if text in ("auto", "software"):
        index = _automatic()
    elif not (typed := _ADAPTER.fullmatch(text)):
        index = find(text, names)
    elif typed["index"] is None:
        index = _automatic() if current is None else current
    elif _INTEGER.fullmatch(typed["index"]):
        index = int(typed["index"])
    else:
        raise DeviceError(f"{text!r} does not end in an index. {adapters.describe(names)}")
    adapters.device(index)
    return index


def _automatic() -> int:
    index = adapters.best()
    for fault in filter(None, map(adapters.fault, range(index))):
        reporting.warn_once(f"{fault} Adapter {index} is used instead. To use it without this warning, choose {index}.")
    if adapters.is_basic_render(index):
        reporting.warn_once(
            f"The only choice is {adapters.BASIC_RENDER}. Install the GPU maker's current driver, or choose 'cpu', "
            f"which is faster. To use it without this warning, choose it by its index, {index}."
        )
    return index


def find(text: str, names: Sequence[str]) -> int:
    """The index that text spells, or that of the one name it is part of. "4090" is a name; "2" never is."""
    wanted = _plain(text)
    partial = [index for index, name in enumerate(names) if text in name.lower()]
    partial = partial or [index for index, name in enumerate(names) if wanted and wanted in _plain(name)]
    if _INTEGER.fullmatch(text) and (int(text) < 100 or not partial):
        return int(text)
    matches = [index for index in partial if _plain(names[index]) == wanted] or partial
    if len(matches) == 1:
        return matches[0]
    listing = adapters.describe(names)
    if matches:
        raise DeviceError(f"{text!r} matches {len(matches)} adapters. Give an index, or more of the name. {listing}")
    raise DeviceError(f"No adapter's name contains {text!r}. Give {_FORMS}. {listing}")


def _plain(name: str) -> str:
    """A name without trademark signs, so that "intel arc" finds "Intel(R) Arc(TM) A770"."""
    return " ".join(re.sub(r"\((?:r|tm)\)|[\N{REGISTERED SIGN}\N{TRADE MARK SIGN}]", " ", name.lower()).split())
