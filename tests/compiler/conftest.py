import pytest

from keras_dml.executors.tiers import TIERS


@pytest.fixture(params=TIERS, ids=lambda tier: tier.name)
def lower(request):
    """Every tier runs the same tests."""
    return request.param.build
