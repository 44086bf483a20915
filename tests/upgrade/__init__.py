"""What a release left running, armed, kept or powered off is seen through by this checkout."""

import pytest

pytest.register_assert_rewrite("tests.upgrade.scenarios", "tests.upgrade.site")
