"""torch-directml's tensors as `Views`. They have neither storage nor offsets."""

from torch import Tensor

from keras_dml import torch_compat
from keras_dml.engines.base import Views
from keras_dml.engines.torch_directml import offset_views, view_kernels
from keras_dml.engines.torch_directml.placeholders import InScratch, settle
from keras_dml.engines.torch_directml.tracking import ByObject, released, unwrapped
from keras_dml.runtime import native
from keras_dml.tensors import buffers


class WrappedViews(Views):
    """Views of which those with an offset are wrappers."""

    kinds = Tensor, offset_views.OffsetView
    placeholders = InScratch
    root = staticmethod(offset_views.root)
    whole = staticmethod(view_kernels.whole)
    deferred = staticmethod(offset_views.deferred)
    resize = staticmethod(view_kernels.resize)
    owner = staticmethod(offset_views.owner)
    unwrapped = staticmethod(unwrapped)
    released = staticmethod(released)

    def keep(self, x: Tensor) -> Tensor:
        settle(x)  # The view would stay on the scratch buffer.
        with native.unrecorded(), torch_compat.below_autograd(), torch_compat.no_dispatch_modes():
            return buffers.restride(x, x.shape, x.stride())

    def tracking(self) -> ByObject:
        return ByObject()
