"""A worker that no launcher has started, as on each of several machines."""

import keras_dml

keras_dml.use_device("auto")

import keras  # noqa: E402
import numpy as np  # noqa: E402
import torch.distributed as dist  # noqa: E402

keras.distribution.initialize()
keras.distribution.set_distribution(keras.distribution.DataParallel())

from keras_cases import X, Y, fitted, network  # noqa: E402

np.savez(f"weights{dist.get_rank()}", *fitted(network(), X, Y, batch_size=4, shuffle=False)[0])
print("gloo was given", dist.distributed_c10d.ProcessGroupGloo.address)
