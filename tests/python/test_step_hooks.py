"""Each case has a process of its own, since the compiler patches the optimizers only once."""

import pytest
from helpers import launcher, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "point", ["before_the_optimizer", "before_the_scheduler", "after_the_scheduler", "in_the_step"]
)
def test_step_hooks_still_run_after_torch_compile(point):
    run(launcher(0), "first_compile.py", point)
