import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")
pytest.register_assert_rewrite("harness")
torch.set_num_threads(1)
torch.manual_seed(0)  # For the tensors that test modules make when they are imported.
sys.modules["openvino_telemetry"] = None  # Or importing openvino would report to its makers.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
