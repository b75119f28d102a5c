"""The examples in docs/api.md, extracted from the page and run against a server."""

import json
import re

import pytest
from eager_reference import assert_close
from encoder_models import create_encoder_checkpoint
from in_process import create_app_client
from server_process import REPOSITORY_ROOT, SMOL

PAGE = (REPOSITORY_ROOT / "docs" / "api.md").read_text(encoding="utf-8")
EXAMPLE = re.compile(r"curl localhost:8000(\S+) -d '([^']*)'\n(?:```\s*```json(.*?)```)?", re.DOTALL)
ENCODER_SECTION = re.search(r"### Attention on encoders.*?\n## ", PAGE, re.DOTALL)[0]
EXAMPLES, ENCODER_EXAMPLES = EXAMPLE.findall(PAGE.replace(ENCODER_SECTION, "")), EXAMPLE.findall(ENCODER_SECTION)


def test_curl_examples_return_the_documented_responses(serve):
    assert len(EXAMPLES) + len(ENCODER_EXAMPLES) == PAGE.count("curl ")
    for route, body, documented in EXAMPLES:
        response = serve(SMOL).post(route, content=body)
        assert response.status_code == 200, response.text
        for name, value in json.loads(documented or "{}").items():
            if name == "weights":
                assert_close(response.json()[name], value, 0.01)  # the page rounds them
            else:
                assert response.json()[name] == value


def test_encoder_examples_return_masks_and_pair_rows(tmp_path):
    with create_app_client(create_encoder_checkpoint(tmp_path, "bert")) as client:
        masked, paired = (client.post(route, content=body).json() for route, body, _ in ENCODER_EXAMPLES)
    assert [len(top) for top in masked["top_logprobs"] if top] == [3]
    assert [row["start"] for row in paired["rows"]] == list(range(*paired["spans"]["pair"]))


def test_span_example_returns_the_documented_weights(serve):
    (body,) = (body for _, body, _ in EXAMPLES if "under the bed" in body)
    [[documented]] = json.loads(re.search(r"`weights` is `(\[\[\[.*?)`", PAGE)[1])
    assert serve(SMOL).post("/attention", content=body).json()["weights"][0][0] == pytest.approx(documented, abs=0.01)


def test_npz_example_runs(serve):
    (program,), namespace = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), {}
    exec(program.replace("http://localhost:8000", str(serve(SMOL).base_url).rstrip("/")), namespace)
    assert namespace["weights"].shape == (len(namespace["meta"]["heads"]), 3, 3) == (270, 3, 3)
