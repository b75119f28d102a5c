"""Server processes, request helpers, and the transformers reference models."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import httpx

REPOSITORY_ROOT = Path(__file__).parents[2]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
T5 = "google-t5/t5-small"
CLEARHEAD_COMMAND = [sys.executable, "-m", "clearhead_service"]
PROSE = " ".join((topics["execmodel"] + topics["objects"] + topics["types"]).split())


class Server:
    """A `clearhead serve` process on a free loopback port."""

    def __init__(self, *arguments, env=None, command=CLEARHEAD_COMMAND):
        self.directory = tempfile.TemporaryDirectory()
        self.log_path = Path(self.directory.name) / "log"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", "0", *map(str, arguments)],
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )
        deadline = time.monotonic() + 300
        while not (ready_match := re.search(r"Ready at (http://\S+:(\d+))", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.05)
        self.url, self.port = ready_match[1], int(ready_match[2])
        self.client = httpx.Client(base_url=self.url, timeout=180)

    @property
    def log(self):
        return self.log_path.read_text()

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()
        self.directory.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def post_json(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def post_stream(client, route, **body):
    """Return the JSON events of a streamed response."""
    with client.stream("POST", route, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        lines = response.read().split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def load_reference_tokenizer(model):
    """Load the checkpoint's tokenizer.json unchanged. `AutoTokenizer` would rebuild its pipeline."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(model)


@cache
def load_reference(model):
    """Return the reference tokenizer and transformers' eager float32 model."""
    import torch
    from transformers import AutoModelForCausalLM

    reference_model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    return load_reference_tokenizer(model), reference_model.eval().requires_grad_(False)
