import functools

import pytest

from keras_dml.executors import tiered
from keras_dml.executors.command_list.executor import CommandList, FusedList
from keras_dml.executors.python_replay import PythonReplay


@pytest.fixture(params=[PythonReplay, CommandList, FusedList], ids=lambda executor: executor.__name__)
def lower(request):
    """Every executor runs the same tests."""
    return functools.partial(tiered.compile, executor=request.param)
