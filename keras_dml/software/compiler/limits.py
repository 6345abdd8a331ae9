"""Direct3D's limits for one compute shader."""

from collections.abc import Iterable

_MAX_SHARED = 32 << 10
_MAX_VIEWS = 64
_UNBOUNDED = 1 << 31  # An array of views with no end reaches past this register.


def require(shared: int, declared: Iterable[range]) -> None:
    """Refuses a shader with these bytes of shared memory and these ranges of registers, if a driver may."""
    if shared > _MAX_SHARED:
        raise ValueError(f"it has {shared} bytes of shared memory, and the limit is {_MAX_SHARED}")
    if (views := sum(1 if each.stop > _UNBOUNDED else len(each) for each in declared)) > _MAX_VIEWS:
        raise ValueError(f"it has {views} views, and the limit is {_MAX_VIEWS}")
