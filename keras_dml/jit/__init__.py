"""Records a function, guards what it depends on, and replays it. Nothing here imports Keras.

`replayed` runs each call: it asks the `cache` for a recording, the `policy` whether to make one, and the `recorder` to
make it. `signatures` tells calls apart, and `guards` tells when the model has changed. `framework` is where Keras says
what there is to guard.

The attribute `keras_dml.jit` is the decorator, so import these modules as `from keras_dml.jit import guards`.
"""
