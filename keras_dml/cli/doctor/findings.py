"""What the doctor finds, as data and as text."""

import dataclasses
import os
import re
from typing import Any

from keras_dml.runtime import adapters, usage


def _anonymous(text: str) -> str:
    """Text without the home folder or the user's name in any path, since people publish the doctor's output."""
    home = os.path.expanduser("~").rstrip("\\/") or "~"
    anyones = r"(?:\b[a-z]:|/mnt/[a-z])?[\\/]+(?:users|home)[\\/]+[^\\/\"]+"
    named = rf"(?<=[\\/]){re.escape(os.path.basename(home) or '~')}"
    return re.sub(rf"(?i){anyones}|(?:{re.escape(home)}|{named})(?![\w-])", "~", text)


@dataclasses.dataclass
class Finding:
    name: str
    ok: bool
    detail: str
    seconds: float | None = None

    def __post_init__(self) -> None:
        self.detail = _anonymous(self.detail)

    def __str__(self) -> str:
        return f"{'ok' if self.ok else 'FAIL':4}  {self.name:16}  {self.detail}"


class BadChoice(Finding):
    """The finding that there are adapters, but the user has named none of them."""


@dataclasses.dataclass
class Examination:
    """One adapter's results."""

    index: int
    name: str
    float64: bool
    software: bool
    findings: list[Finding] = dataclasses.field(default_factory=list)
    #: The faulty operators that can be sent to the CPU, and the variable that does it.
    cpu_operators: list[str] = dataclasses.field(default_factory=list)
    setting: str | None = None
    basic_render: bool = False
    compute_only: bool = False
    hardware_id: str | None = None
    driver: str | None = None
    memory: dict[str, int | None] = dataclasses.field(default_factory=dict)
    fallbacks: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        total = self.memory.get("total")
        facts = [self.hardware_id, self.driver and f"driver {self.driver}", total and usage.in_units(total)]
        facts.append(f"{'with' if self.float64 else 'no'} float64")
        lines = [f"\nAdapter {self.index}: {self.name} ({', '.join(str(each) for each in facts if each)})"]
        if self.basic_render:
            lines.append(f"This is {adapters.BASIC_RENDER}.")
        if self.compute_only:
            lines.append(f"This is {adapters.COMPUTE_ONLY}.")
        lines += map(str, self.findings)
        lines += dict.fromkeys(f"CPU   {row['operator']:16}  {row['reason']}" for row in self.fallbacks)
        if self.setting:
            lines.append(f"To run the faulty operators on the CPU, set {self.setting}")
        return "\n".join(lines)


@dataclasses.dataclass
class Diagnosis:
    installation: list[Finding]
    adapters: list[Examination] = dataclasses.field(default_factory=list)

    def add(self, found: Finding | Examination) -> None:
        if isinstance(found, Finding):
            self.installation.append(found)
        else:
            self.adapters.append(found)

    @property
    def faulty(self) -> list[int]:
        return [adapter.index for adapter in self.adapters if not all(each.ok for each in adapter.findings)]

    @property
    def status(self) -> int:
        if not self.adapters or not all(each.ok for each in self.installation):
            return 3
        return 1 if self.faulty else 0

    @property
    def verdict(self) -> str:
        if [type(each) for each in self.installation if not each.ok] == [BadChoice]:
            return "The installation is sound, but there is no such adapter to examine. Choose another with --device."
        if self.status == 3:
            return "keras-dml cannot be relied on here until what is marked FAIL is put right."
        if self.status == 1:
            return (
                f"Do not use adapter {' or '.join(map(str, self.faulty))} as it is. Update its driver, or apply the "
                "setting if one is given, and run the doctor again."
            )
        return "Every adapter that was examined matches the CPU."
