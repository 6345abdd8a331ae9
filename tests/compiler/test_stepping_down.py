"""Whatever goes wrong with a command list, the step gives the right numbers, and one warning says why it is slower."""

import sys
import time
import warnings

import keras
import numpy as np
import pytest
import torch

import keras_dml
from keras_dml import caches, reporting
from keras_dml.compiler.record.recording import record
from keras_dml.d3d12 import Refused
from keras_dml.engines.base import DeviceError
from keras_dml.engines.torch_directml import private_layout
from keras_dml.executors import tiered
from keras_dml.executors.command_list import compiling
from keras_dml.executors.tiers import COMMAND_LIST, PYTHON
from keras_dml.executors.validation import self_test, shader_trial
from keras_dml.primitives import pointwise
from keras_dml.runtime import errors, queues
from keras_dml.tensors import constants
from tests.compiler.steps import Trainer, assert_like_the_cpu, wait_for_lists


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch):
    wait_for_lists(monkeypatch)
    monkeypatch.delenv(tiered.VARIABLE, raising=False)
    monkeypatch.setattr(reporting, "_warned", set())


def train(device, name):
    """Two models, as the CPU trains them, by the executor of this name. Gives the warnings."""

    def history(device):
        trainers = [Trainer(device).record(executor=tiered.compile) for _ in range(2)]
        losses = [trainer() for _ in range(3) for trainer in trainers]
        assert device == "cpu" or {each.run.executable.name for each in trainers} == {name}
        return [*losses, *trainers[0].weights, trainers[1].weights[0].grad]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_like_the_cpu(history, device)
    return [str(each.message) for each in caught]


def mistranslate(monkeypatch, change):
    """Spoils the sums of lists, and not those of eager work."""

    def translate(each, is_generic, original=compiling._translate):
        call = original(each, is_generic)
        return change(call) if each.primitive is pointwise.add else call

    monkeypatch.setattr(compiling, "_translate", translate)
    monkeypatch.setattr(shader_trial, "once", lambda key, work: work)


def unknown_binary(monkeypatch, device):
    monkeypatch.setattr(private_layout, "build", lambda: "0" * 16)
    return "this build of torch-directml is not the released"


def refused_operator(monkeypatch, device):
    mistranslate(monkeypatch, lambda call: call._replace(operator=call.operator._replace(kind=9999)))
    return r"the driver refused (CreateOperator failed with 0x80070057)"


def wrong_numbers(monkeypatch, device):
    mistranslate(monkeypatch, lambda call: call._replace(operator=call.operator._replace(kind=30)))  # A difference.
    return "the list gave other numbers"


def removed_directml_device(monkeypatch, device):
    """That of the lists is not that of eager work, and the tensors live on."""
    mistranslate(monkeypatch, lambda call: call._replace(inputs=call.inputs[:1]))
    return "the driver refused"


def no_room(monkeypatch, device):
    def allocate(size):
        raise errors.out_of_memory(size, device)

    monkeypatch.setattr(queues.of(device), "allocate", allocate)
    return "its arena does not fit"


def failed_self_test(monkeypatch, device):
    monkeypatch.setitem(self_test._faults, (device, COMMAND_LIST.name), "their self-test failed")
    return "their self-test failed"


FAULTS = [pytest.param(unknown_binary, marks=pytest.mark.engine("torch-directml"))]
FAULTS += [refused_operator, wrong_numbers, removed_directml_device, no_room, failed_self_test]


def test_the_default_is_a_list(device):
    assert train(device, "command list") == []


@pytest.mark.unpoisoned
@pytest.mark.parametrize("fault", FAULTS)
def test_it_steps_down_and_says_so_once(fault, device, monkeypatch):
    reason = fault(monkeypatch, device)
    (message,) = train(device, "python")
    assert reason in message and tiered.VARIABLE in message


@pytest.mark.unpoisoned
@pytest.mark.filterwarnings("ignore:keras-dml replays")
def test_a_fault_in_one_list_leaves_the_others_right(device, monkeypatch):
    def history(device):
        earlier = Trainer(device).record(executor=tiered.compile)
        seen = [earlier(), earlier()]
        with monkeypatch.context() as patch:
            removed_directml_device(patch, device)
            seen.append(Trainer(device).record(executor=tiered.compile)())
        later = Trainer(device).record(executor=tiered.compile)
        seen += [earlier.weights[0].grad, earlier(), earlier(), later(), later()]
        assert device == "cpu" or later.run.executable.name == "command list"
        return seen

    assert_like_the_cpu(history, device)


def test_a_faulty_pass_is_done_without(device, monkeypatch):
    faulty = {"passes": (lambda graph: graph._replace(instructions=graph.instructions[::-1]),)}
    monkeypatch.setitem(tiered._CHOICES, "auto", [COMMAND_LIST._replace(**faulty)])
    monkeypatch.setattr(tiered, "PYTHON", PYTHON._replace(**faulty))
    (message,) = train(device, "python")
    assert "a fault of keras-dml's" in message


def test_insisting_gives_an_error_and_changes_nothing(device, monkeypatch):
    monkeypatch.setenv(tiered.VARIABLE, ' "Command List" ')
    wrong_numbers(monkeypatch, device)
    trainer = Trainer(device).record(executor=tiered.compile)
    before = [x.detach().cpu() for x in trainer.weights]
    with pytest.raises(RuntimeError, match=r"list cannot serve, because the list gave other numbers.* Unset it"):
        trainer()
    torch.testing.assert_close([x.detach().cpu() for x in trainer.weights], before, rtol=0, atol=0)


@pytest.mark.keras
@pytest.mark.parametrize(("text", "name"), [("", "command list"), ("AUTO", "command list"), ("'Python' ", "python")])
def test_the_variable_chooses_and_the_report_says(text, name, monkeypatch):
    monkeypatch.setenv(tiered.VARIABLE, text)
    model, x = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)], name="mine"), np.ones((8, 4), "float32")
    model.compile("sgd", "mse")
    with keras_dml.track() as report:
        model.fit(x, x, batch_size=2, validation_data=(x, x), verbose=0)
        model.predict(x, batch_size=2, verbose=0)
    assert report.to_dict()["executors"] == {f"mine.{step}_step": name for step in ("train", "test", "predict")}
    assert f"mine.train_step is replayed by the {name} executor: " in str(keras_dml.report())


def test_a_mistake_in_the_variable_loses_no_step(monkeypatch):
    monkeypatch.setenv(tiered.VARIABLE, "lists")
    model, x = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), np.ones((8, 4), "float32")
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"KERAS_DML_EXECUTOR must be 'auto', 'fused', .* not 'lists'"):
        model.fit(x, x, batch_size=2, verbose=0)
    assert model.optimizer.iterations.numpy() == 1


def test_an_input_that_the_step_changes_under_another_name(device):
    def history(device):
        state, other = torch.ones(4, device=device), torch.ones(4, device=device)

        def step(inputs):
            state.add_(1)
            return [inputs[0].mul_(2) + inputs[1] + state]

        attempt = device != "cpu" and record(step, [other * 1, other * 1], [])
        run = attempt.finish(tiered.compile) if attempt else step([other * 1, other * 1]) and step
        calls = ([state, other], [other * 1, other], [other * 1, state.view(4)], [other, other], [other * 1, other])
        return [run(inputs)[0] for inputs in calls] + [state, other]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_like_the_cpu(history, device)


class TestTheSelfTest:
    @pytest.fixture
    def children(self, monkeypatch, tmp_path):
        """How often a child has been started, with an empty cache."""
        started, original = [], self_test._in_child
        monkeypatch.setenv(caches.VARIABLE, f'"{tmp_path / "my cäche"}" ')
        monkeypatch.setattr(self_test, "_faults", {})
        monkeypatch.setattr(self_test, "_in_child", lambda *args: started.append(args) or original(*args))
        return started

    @pytest.fixture
    def as_a_new_process(self, device):
        """Gives the self-test's fault, or None."""

        def run(**options):
            self_test._faults.clear()
            try:
                return self_test.require(device, **options)
            except Refused as error:
                return str(error)

        return run

    def child(self, monkeypatch, code):
        monkeypatch.setattr(self_test, "_CHILD", f"import os, time; print({self_test._STARTED!r}, flush=True); {code}")

    def test_a_crash_is_remembered_from_the_second_until_the_doctor_asks(self, children, as_a_new_process, monkeypatch):
        with monkeypatch.context() as patch:
            self.child(patch, "os._exit(3)")
            assert all("self-test failed on this driver, with status 3" in as_a_new_process() for _ in range(4))
            assert len(children) == 2
            (file,) = caches.folder().glob("self-tests/*")
            file.write_bytes(file.read_bytes()[:-5])
            assert "status 3" in as_a_new_process() and len(children) == 3
        assert [as_a_new_process(anew=True), as_a_new_process()] == [None, None] and len(children) == 4

    def test_wrong_numbers_are_remembered_at_once(self, children, as_a_new_process, monkeypatch):
        self.child(monkeypatch, f"raise ValueError({self_test._WRONG!r})")
        assert all("wrong numbers" in as_a_new_process() for _ in range(2)) and len(children) == 1

    def test_a_time_out_is_no_lasting_verdict(self, children, as_a_new_process, monkeypatch):
        monkeypatch.setattr(self_test, "_TIMEOUT", 0.01)
        self.child(monkeypatch, "time.sleep(60)")
        assert all("no answer" in as_a_new_process() for _ in range(3)) and len(children) == 2
        monkeypatch.setattr(self_test, "_TIMEOUT", 300)
        self.child(monkeypatch, f"print({self_test._PASSED!r})")
        later = time.time() + 3601
        monkeypatch.setattr(time, "time", lambda: later)
        assert as_a_new_process() is None

    def test_what_is_not_the_drivers_fault_is_not_remembered(self, children, as_a_new_process, monkeypatch):
        self.child(monkeypatch, "raise OSError('CreateDescriptorHeap failed with 0x8007000E')")
        assert "0x8007000E" in as_a_new_process()
        monkeypatch.setattr(sys, "executable", "python that is missing")
        assert "could not start" in as_a_new_process()
        monkeypatch.setattr(sys, "frozen", True, raising=False)
        assert "frozen application" in as_a_new_process()
        assert not caches.folder().exists()

    def test_a_host_program_is_not_started(self, children, as_a_new_process, monkeypatch, tmp_path):
        monkeypatch.setattr(sys, "executable", str(tmp_path / "qgis-bin.exe"))
        self.child(monkeypatch, f"print({self_test._PASSED!r})")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "exec_prefix", str(tmp_path))
            assert "needs a Python to start" in as_a_new_process()
        assert as_a_new_process() is None

    def test_it_notices_eager_work_that_is_as_wrong_as_the_lists(self, device, monkeypatch):
        def send(host, device, original=constants.send):
            return original(host * 1.1 if host.dim() == 2 else host, device)

        monkeypatch.setattr(constants, "send", send)
        with pytest.raises(Refused, match="eager work gave wrong numbers"):
            self_test.examine(device)

    def test_with_wrong_eager_work_there_is_no_stepping_down(self, children, device, monkeypatch):
        self.child(monkeypatch, f"raise ValueError({self_test._ALL_WRONG!r})")
        with pytest.raises(DeviceError, match=r"cannot be trusted.*doctor"):
            train(device, "python")

    def test_it_notices_lists_that_overtake_eager_work(self, device, monkeypatch):
        queue = queues.of(device)
        monkeypatch.setattr(queue, "_flush", lambda: None)
        with pytest.raises(Refused, match="wrong numbers"):
            self_test.examine(device)
