import os

import pytest

pytest.register_assert_rewrite("job", "torch_job", "dlpack")

# Ranks are forks of this process, so it must start no thread pool. Gloo stays on loopback.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
