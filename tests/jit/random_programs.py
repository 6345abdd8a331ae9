"""Random programs round a recorded call: what it does, what it is given, and what becomes of its results."""

import random
import types

import keras
import torch

import keras_dml

SIZE, ROUNDS = 4, 11


def _loss(tensors):
    return sum((x * x).mean() for x in tensors)


# What a call can do. Each takes the world, the call's tensors so far, and two of them. It may give a new one.


def _add(world, seen, a, b):
    return a + b


def _multiply(world, seen, a, b):
    return a * b.tanh() * world.scale


def _project(world, seen, a, b):
    return (a @ world.weights[0]).tanh()


def _project_by_a_sum(world, seen, a, b):
    return a @ (world.weights[1] + world.weights[2])


def _add_a_transpose(world, seen, a, b):
    return a * (world.weights[1] + world.weights[2].T)


def _use_the_table(world, seen, a, b):
    return a + world.table[1]


def _use_the_anchor(world, seen, a, b):
    return a * world.anchor


def _look_up(world, seen, a, b):
    return a[world.rows]


def _transpose(world, seen, a, b):
    return a.T


def _repeat_a_row(world, seen, a, b):
    return a[2].expand(SIZE, SIZE)


def _detach(world, seen, a, b):
    return a.detach()


def _take_a_weight(world, seen, a, b):
    return world.weights[0]


def _take_a_row_of_the_table(world, seen, a, b):
    return world.table[2]


def _with_gradients(world, seen, a, b):
    with torch.enable_grad():
        return a * world.weights[1]


def _without_gradients(world, seen, a, b):
    with torch.no_grad():
        return a * world.weights[1]


def _compare_identities(world, seen, a, b):
    return a * (2 if seen[0] is seen[1] else 0.5) + (seen[0] is world.anchor)


def _read_an_attribute(world, seen, a, b):
    return a * getattr(seen[0], "unit", 1.0)


def _set_an_attribute(world, seen, a, b):
    if a is not world.weights[0] and a is not world.anchor:
        a.unit = 0.25


def _require_a_gradient(world, seen, a, b):
    if seen[0]._base is None and seen[0] is not world.anchor:
        seen[0].requires_grad_()


def _retain_a_gradient(world, seen, a, b):
    if a.requires_grad:
        a.retain_grad()


def _write_the_table(world, seen, a, b):
    world.table.mul_(0.5).add_(a.detach().tanh())


def _write_a_weight(world, seen, a, b):
    with torch.no_grad():
        world.weights[2].mul_(0.9)


def _write_a_weight_unseen(world, seen, a, b):
    world.weights[1].data.mul_(0.9)


def _write_a_tensor(world, seen, a, b):
    if not a.requires_grad and 0 not in a.stride():
        a.mul_(0.5)


def _backward(world, seen, a, b):
    if (loss := _loss([seen[-1]])).requires_grad:
        loss.backward()


def _backward_and_retain(world, seen, a, b):
    if (loss := _loss([a, b])).requires_grad:
        loss.backward(retain_graph=True)


def _take_a_gradient(world, seen, a, b):
    if a.requires_grad and torch.is_grad_enabled():
        return torch.autograd.grad(_loss([a, seen[-1]]), a, retain_graph=True)[0]


def _read_a_gradient(world, seen, a, b):
    return a if world.weights[0].grad is None else a + world.weights[0].grad


def _clear(world, seen, a, b):
    world.optimizer.zero_grad()


def _update(world, seen, a, b):
    world.optimizer.step()


_ARITHMETIC = [*[_add, _project, _project_by_a_sum] * 2, _multiply, _use_the_table, _use_the_anchor, _look_up]
_ODD = [
    *(_add_a_transpose, _transpose, _repeat_a_row, _detach, _take_a_weight, _take_a_row_of_the_table),
    *(_with_gradients, _without_gradients, _compare_identities, _read_an_attribute, _set_an_attribute),
    *(_require_a_gradient, _retain_a_gradient, _write_the_table, _write_a_weight, _write_a_weight_unseen),
    *(_write_a_tensor, _backward, _backward_and_retain, _take_a_gradient, _read_a_gradient, _clear, _update),
]
_ARGUMENTS = [
    *["new"] * 3,
    *["leaf", "encoded"] * 2,
    *("same", "computed from the first", "row of the table", "slice of the data", "column of the data"),
    *("with an attribute", "kept leaf", "anchor", "last result", "transposed"),
]
_AFTERWARDS = [
    *["backward"] * 4,
    *("nothing", "backward twice", "backward of the first", "backward of each", "backward later", "grad"),
    *("second derivative", "write to a result", "update before backward"),
]
_BETWEEN = [
    *["update and clear", "nothing"] * 3,
    *("clear", "fill with zeros", "halve the gradients", "hold the gradients", "write a weight"),
]
_CHANGES = ["rebind a weight", "freeze a weight", "change a number", "replace the anchor", "give a gradient"]


class Program:
    """Each round mostly repeats the program's habits, so that calls are replayed, and now and then departs."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.seed = seed
        self.is_model = draw.random() < 0.5
        body = [draw.choice(_ARITHMETIC) for _ in range(draw.randint(1, 3))]
        for _ in range(draw.choice([0, 0, 1, 1, 2, 3])):
            body.insert(draw.randint(0, len(body)), draw.choice(_ODD))
        if draw.random() < 0.25:  # A whole step, or a part of one.
            body = [_clear] * draw.randint(0, 1) + body + [_backward] + [_update] * draw.randint(0, 1)
        self.body = [(each, -draw.choice([1, 1, 2]), draw.randrange(8)) for each in body]
        self.returned = [-1, *(-draw.randint(1, 4) for _ in range(draw.choice([0, 0, 0, 1, 2])))]
        options = [_ARGUMENTS, _ARGUMENTS, [True] * 4 + [False], _AFTERWARDS, _BETWEEN, ["nothing"]]
        habits = [draw.choice(each) for each in options]
        self.rounds = [
            [draw.choice(each) if draw.random() < 0.07 else habit for each, habit in zip(others, habits, strict=True)]
            for others in [[*options[:-1], _CHANGES]] * ROUNDS
        ]
        if any("second derivative" in each for each in self.rounds):  # test_borders.py has the other order.
            self.body.sort(key=lambda each: each[0] is not _require_a_gradient)

    def __str__(self):
        body = [(each.__name__, *places) for each, *places in self.body]
        kind = "a model" if self.is_model else "jit"
        return "\n".join(map(str, [f"seed {self.seed}, {kind}", body, self.returned, *self.rounds]))

    def run(self, device, wrap=None):
        """All that the program saw, in order. The last is the error that ended it, if any. `wrap` replaces `jit`."""
        run = _Run(self, device, wrap)
        try:
            for each in self.rounds:
                run.round(*each)
            run.see("at last", [*run.everything, *(x.grad for x in run.everything if x.is_leaf or x.retains_grad)])
        except RuntimeError as error:
            run.log.append(("error", str(error)))
        return run.log


def _function(body, returned, world):
    def function(first, second):
        seen = [first, second]
        for each, a, b in body:
            if (new := each(world, seen, seen[a], seen[b % len(seen)])) is not None:
                seen.append(new)
        return [seen[max(place, -len(seen))] for place in returned]

    return function


class _Model(keras.Model):
    def __init__(self, function):
        super().__init__(name="program", autocast=False)
        self.function, self.built = function, True
        self._convert_input_args = False

    def call(self, first, second):
        return self.function(first, second)


class _Run:
    def __init__(self, program, device, wrap):
        self._device, self._generator = device, torch.Generator().manual_seed(program.seed)
        self._is_model = program.is_model or wrap
        weights = [torch.nn.Parameter(self._new()) for _ in range(3)]
        self._world = types.SimpleNamespace(
            weights=weights,
            optimizer=torch.optim.SGD(weights, 0.05),
            table=self._new(3),
            anchor=self._new(),
            rows=torch.tensor([2, 0, 0, 3], device=device),
            scale=1.0,
        )
        self._encoder, self._leaf = self._new().requires_grad_(), self._new().requires_grad_()
        self._data, self._last, self._later, self._held = self._new(SIZE), self._new(), [], []
        function = _function(program.body, program.returned, self._world)
        self._call = (wrap or (_Model if program.is_model else keras_dml.jit))(function)
        self.log, self.everything = [], [self._encoder, self._leaf, self._data]

    def _new(self, *more):
        return (torch.randn(*more, SIZE, SIZE, generator=self._generator) * 0.5).to(self._device)

    def see(self, what, tensors):
        for x in tensors:
            facts = x is not None and (x.requires_grad, getattr(x, "unit", None), [x is y for y in tensors])
            self.log.append((what, facts, None if x is None else x.detach().cpu()))

    def _argument(self, kind, first):
        world, place = self._world, 1 + len(self.everything) % (SIZE - 1)
        x = self._new()
        if kind == "with an attribute":
            x.unit = 0.5
        makers = {
            "leaf": x.requires_grad_,
            "encoded": lambda: x + self._encoder,
            "same": lambda: x if first is None else first,
            "computed from the first": lambda: x if first is None else first * 2,
            "row of the table": lambda: world.table[place % 3],
            "slice of the data": lambda: self._data[place],
            "column of the data": lambda: self._data[:, place],
            "kept leaf": lambda: self._leaf,
            "anchor": lambda: world.anchor,
            "last result": lambda: self._last.detach().tanh(),
            "transposed": lambda: x.T,
        }
        return makers.get(kind, lambda: x)()

    def round(self, first, second, has_grad, afterwards, between, change):
        arguments = [self._argument(first, None)]
        arguments.append(self._argument(second, arguments[0]))
        with torch.set_grad_enabled(has_grad):
            results = self._call(*arguments)
        self.see("results", [*results, *arguments])
        self._last = results[0]
        self.everything += [*arguments, *results]
        self._use(results, arguments, afterwards)
        world = self._world
        self.see("gradients", [x.grad for x in (*world.weights, *arguments) if x.is_leaf or x.retains_grad])
        self._go_on(between)
        self._change(change)
        self.see("state", [*world.weights, world.table, world.anchor, self._encoder.grad, *self._held])

    def _use(self, results, arguments, how):
        live = [x for x in results if x.requires_grad]
        if how == "write to a result" and 0 not in results[0].stride():
            with torch.no_grad():
                results[0].mul_(0.5)
            self.see("after a write", [*results, *arguments])
        if how in ("nothing", "write to a result") or not live:
            return
        if how == "update before backward":
            self._world.weights[1].data.mul_(0.9)
        if how in ("grad", "second derivative"):
            sources = [x for x in (*arguments, *self._world.weights) if x.requires_grad]
            grads = torch.autograd.grad(_loss(live), sources, create_graph=how != "grad", allow_unused=True)
            self.see("grad", grads)
            live = [x for x in grads if x is not None and x.requires_grad]
        elif how == "backward twice":
            _loss(live).backward(retain_graph=True)
        elif how == "backward later":
            self._later, live = ([], self._later + live) if self._later else (live, [])
        groups = [[x] for x in live] if how == "backward of each" else [live[:1] if "first" in how else live]
        for group in filter(None, groups):
            _loss(group).backward()

    def _go_on(self, how):
        world = self._world
        grads = [x.grad for x in world.weights if x.grad is not None]
        if how == "update and clear" and not self._later:
            world.optimizer.step()
        if how in ("update and clear", "clear", "fill with zeros", "hold the gradients"):
            self._held = grads if how == "hold the gradients" else []
            world.optimizer.zero_grad(set_to_none=how != "fill with zeros")
        for grad in grads if how == "halve the gradients" else ():
            grad.mul_(0.5)
        if how == "write a weight" and not self._later:
            with torch.no_grad():
                world.weights[0].mul_(0.9)

    def _change(self, how):
        """Under `jit`, a number keeps the value that it had."""
        world = self._world
        if how == "rebind a weight" and not self._later:
            world.weights[0].data = self._new()
        elif how == "freeze a weight":
            world.weights[1].requires_grad_(not world.weights[1].requires_grad)
        elif how == "change a number" and self._is_model:
            world.scale += 0.5
        elif how == "replace the anchor":
            world.anchor = self._new()
        elif how == "give a gradient":
            world.weights[0].grad = self._new()


def difference(actual, expected):
    """The first thing that the replayed program saw otherwise, or None. Where eager raises, it may go on."""
    for number, (mine, theirs) in enumerate(zip(actual, expected, strict=False)):
        if theirs[0] == "error" or (mine[0] == "error" and "must run a replayed call again" in mine[1]):
            return None
        is_same = mine[:2] == theirs[:2]
        if is_same and mine[2] is not None:
            scale = theirs[2].abs().nan_to_num(0, 0, 0).max().item()
            is_same = torch.allclose(mine[2], theirs[2], 1e-4, 1e-5 * max(scale, 1), equal_nan=True)
        if not is_same:
            return f"at {number}: {mine}, and not {theirs}"
    return None
