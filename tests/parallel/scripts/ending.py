"""Destroys a group, or exits, just when one of gloo's threads needs the GIL to free a tensor."""

import atexit
import faulthandler
import sys
import time

import torch
import torch.distributed as dist

import keras_dml


def leave_a_tensor_to_gloo(group=None):
    """Worker 1 is late, so worker 0 has let go of its tensor when gloo does. Until it returns, 0 keeps the GIL."""
    dist.barrier(group)
    if dist.get_rank():
        time.sleep(0.2)
        dist.all_reduce(torch.ones(4), group=group)
        return
    sys.setswitchinterval(100)
    dist.all_reduce(torch.ones(4), group=group, async_op=True)
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass


if sys.argv[1] == "exit":
    atexit.register(leave_a_tensor_to_gloo)  # Before the plugin's handlers, so that it runs after them.
keras_dml.use_device("auto")
dist.init_process_group()
faulthandler.dump_traceback_later(60, exit=True)
if sys.argv[1] == "destroy":
    leave_a_tensor_to_gloo(dist.group.WORLD)
    dist.destroy_process_group()
