"""The benchmark's models, and the loop that runs each. Keras is imported only when one is built."""

from keras_dml.cli.bench import loops
from keras_dml.cli.bench.sizes import SIZES as SIZES
from keras_dml.cli.bench.sizes import Size

QUICK = ["mlp", "convnet", "resnet20", "encoder", "gpt", "lstm"]
MODELS = list(SIZES["full"].inputs)
REAL = [name for name in MODELS if name not in QUICK]
SETS = {"quick": QUICK, "real": REAL, "all": MODELS}
LOOPS: dict[str, loops.Loop] = {
    **dict.fromkeys(QUICK, loops.fit),
    **dict.fromkeys(REAL, loops.fit_in_order),
    "resnet50_predict": loops.predict,
    "agent": loops.call,
    "own_loop": loops.train_by_hand,
    "gpt2_generate": loops.generate,
}


def build(name: str, size: Size, jit_compile: bool | str = "auto") -> loops.Workload:
    """A model that is ready for its loop, and one epoch of data."""
    from keras_dml.cli.bench import quick_models, real_models

    return (quick_models if name in QUICK else real_models).build(name, size, jit_compile)
