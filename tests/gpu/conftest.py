"""These tests need real GPUs, of NVIDIA or AMD, and a build of torch for them."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def gpus(tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} sees no GPU", returncode=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONARCH_KEY_FILE", str(tmp_path_factory.mktemp("key") / "key"))
        yield
