import pytest

pytest.register_assert_rewrite("tests.overrides.te.reference", "tests.ranks")
