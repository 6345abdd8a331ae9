"""An adapter's target follows what the system says of it."""

import pytest

from keras_dml.d3d12.dxcore import Facts
from keras_dml.engines import targets
from keras_dml.runtime import queues


@pytest.mark.parametrize(
    "facts", [Facts(), Facts(total=2 << 30), Facts("1414:008C"), Facts("10DE:2330", total=80 << 30)]
)
def test_a_large_nvidia_card_or_an_adapter_that_is_no_gpu_gets_the_defaults(facts):
    assert targets.of(facts)._replace(has_vendor=False) == targets.LARGE


def test_fewer_groups_fill_a_smaller_gpu():
    cards = [
        Facts("1002:67DF", total=8 << 30),
        Facts("1002:699F", total=2 << 30),
        Facts("1002:15DD", is_integrated=True),
    ]
    large, small, integrated = map(targets.of, cards)
    assert large.matmul_groups > small.matmul_groups > integrated.matmul_groups
    assert large.threads > small.threads > integrated.threads


@pytest.mark.usefixtures("counters")  # Only the software adapter can take another maker's name.
def test_the_engine_asks_the_adapter(run_python, device):
    code = """
        import keras_dml
        device = keras_dml.current_device()
        from keras_dml.runtime import queues
        print(keras_dml.engines.current().target(device), queues.of(device).has_float16())
    """
    expected = targets.of(Facts("8086:9A49", is_integrated=True))
    printed = run_python(
        code, {"SOFTDML_VENDOR": str(0x8086), "SOFTDML_INTEGRATED": "1", "SOFTDML_FLOAT16": "0"}
    ).stdout
    assert printed.strip() == f"{expected} False" and expected != targets.LARGE
    assert queues.of(device).has_float16()
