"""The list of what differs on vkd3d names only tests that exist."""

from tests.vkd3d.differences import ON_EVERY_DRIVER, ON_LAVAPIPE


def test_each_known_difference_names_a_test(pytestconfig):
    for listed in (ON_EVERY_DRIVER | ON_LAVAPIPE).values():
        for file, name in (test.partition("[")[0].split("::") for test in listed):
            assert f"def {name}(" in (pytestconfig.rootpath / file).read_text(encoding="utf-8")
