"""The batch and the shape of each model's input, at each size."""

from dataclasses import dataclass
from typing import NamedTuple


class _Input(NamedTuple):
    batch: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Size:
    """A size at which the models are run. Both sizes have the same layers."""

    inputs: dict[str, _Input]
    vocabulary: int  # Of the quick models.
    narrowing: int  # Divides every width, except in Keras's applications.
    steps: int  # In an epoch.


# Full, and small.
_INPUTS = {
    "mlp": (_Input(256, (784,)), _Input(16, (64,))),
    "convnet": (_Input(128, (28, 28, 1)), _Input(8, (12, 12, 1))),
    "resnet20": (_Input(128, (32, 32, 3)), _Input(4, (8, 8, 3))),
    "encoder": (_Input(32, (128,)), _Input(2, (8,))),
    "gpt": (_Input(16, (256,)), _Input(2, (8,))),
    "lstm": (_Input(64, (80,)), _Input(4, (8,))),
    "resnet50": (_Input(32, (224, 224, 3)), _Input(2, (32, 32, 3))),
    "mobilenet": (_Input(32, (224, 224, 3)), _Input(2, (32, 32, 3))),
    "efficientnet": (_Input(32, (224, 224, 3)), _Input(2, (32, 32, 3))),
    "resnet50_predict": (_Input(32, (224, 224, 3)), _Input(2, (32, 32, 3))),
    "unet": (_Input(16, (128, 128, 3)), _Input(2, (16, 16, 3))),
    "bert": (_Input(16, (128,)), _Input(2, (8,))),
    "bilstm": (_Input(32, (200,)), _Input(4, (8,))),
    "vit": (_Input(64, (64, 64, 3)), _Input(2, (16, 16, 3))),
    "vae": (_Input(128, (28, 28, 1)), _Input(4, (12, 12, 1))),
    "agent": (_Input(10, (8,)), _Input(10, (8,))),
    "own_loop": (_Input(64, (32, 32, 3)), _Input(4, (16, 16, 3))),
    "gpt2_generate": (_Input(8, ()), _Input(2, ())),
}
SIZES = {
    "full": Size({name: full for name, (full, _) in _INPUTS.items()}, vocabulary=8000, narrowing=1, steps=30),
    "small": Size({name: small for name, (_, small) in _INPUTS.items()}, vocabulary=64, narrowing=8, steps=4),
}
