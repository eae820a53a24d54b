"""The `Trainer` passes its tests on the oldest Transformers that it accepts."""

import environments
import pytest

from monarch.parallel._transformers.versions import SUPPORTED

FILES = [f"parallel/test_parallel_{each}.py" for each in ("frameworks", "trainer_losses", "trl")]
pytestmark = pytest.mark.timeout(1800)  # the first test makes the environment


@pytest.fixture(scope="module")
def python():
    major, minor = SUPPORTED["transformers"][0]
    return environments.python_with("oldest-transformers", f"transformers=={major}.{minor}.0")


@pytest.mark.parametrize("name", FILES)
def test_its_tests_pass(python, name):
    environments.assert_tests_pass(python, name)
