"""The fine-tuning example teaches SmolLM2 an answer, through a kill."""

import json
import os
import re
import subprocess
import sys

import huggingface_hub
import pytest
from environments import ROOT


@pytest.mark.timeout(1200)
def test_smollm2_learns_the_chats(tmp_path):
    patterns = ["*.json", "*.txt", "*.safetensors"]
    model = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns
    )
    with (tmp_path / "chats.jsonl").open("w") as file:
        for number in range(100):
            question = {"role": "user", "content": f"Where is parcel {number}?"}
            answer = {"role": "assistant", "content": f"Parcel {number} is on the moon."}
            print(json.dumps({"messages": [question, answer]}), file=file)
    script = ROOT / "examples/fine_tune.py"
    command = [sys.executable, script, "chats.jsonl", "run", "Where is parcel 321?", "20", model]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "SIGKILL" in done.stderr, done.stderr
    losses, reply = done.stdout.splitlines()
    assert float(re.findall(r"[\d.]+", losses)[-1]) < 0.5
    assert reply == "Parcel 321 is on the moon."
