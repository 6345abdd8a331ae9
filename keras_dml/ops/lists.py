"""The `_foreach_*` operators, with which torch's optimizers and gradient clipping work on many tensors."""

from keras_dml import torch_compat
from keras_dml.dispatch.registry import aten_operators, kernel
from keras_dml.ops.division import rough
from keras_dml.runtime import native

for _op in aten_operators():
    if _op.name().startswith("aten::_foreach_") and not torch_compat.overload_name(_op).endswith("out"):
        _loop = torch_compat.kernel_at(_op, native.serving_key(_op, native.Key.CPU))
        kernel(_op, raw=True, note="A loop over the tensors.")(rough(_loop))
