"""Runs a functional model's graph so that each tensor is let go after its last use."""

from typing import Any

from keras import Function, tree

from keras_dml.keras_patches.fast_paths import fast_path


@fast_path(Function, "_run_through_graph", why="It keeps every tensor until the call ends.", under_vmap=True)
def _run(function: Function, inputs: object, operation_fn: Any = None, call_fn: Any = None) -> Any:
    given = tree.flatten(inputs)
    levels = function._nodes_by_depth
    if call_fn is not None or len(given) != len(function.inputs):  # Keras is checking, cloning or about to refuse.
        return NotImplemented
    nodes = [node for depth in sorted(levels, reverse=True) for node in levels[depth] if not node.is_input]
    readers = {id(x): node for node in nodes for x in node.input_tensors}  # The last of each.
    readers.update(dict.fromkeys(map(id, function.outputs)))
    values = dict(zip(map(id, function.inputs), given, strict=True))
    for node in nodes:
        keys = list(map(id, node.input_tensors))
        if not node.operation or not all(map(values.__contains__, keys)):
            continue
        args, kwargs = node.arguments.fill_in(values)
        for key in keys:
            if readers[key] is node:
                values.pop(key, None)
        operation = node.operation if operation_fn is None else operation_fn(node.operation)
        for key, result in zip(map(id, node.outputs), tree.flatten(operation(*args, **kwargs)), strict=False):
            if key in readers:
                values[key] = result
        result = None
    return tree.pack_sequence_as(function._outputs_struct, [values[id(x)] for x in function.outputs])
