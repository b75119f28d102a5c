"""`embed`, `rerank` and `classify`, and the notebook drawings of encoder and cross-attention maps."""

import re

import numpy as np
import pytest
from encoder_models import create_encoder_checkpoint
from pooling_models import HIDDEN_SIZE, TEXTS, create_classifier, create_embedder

from clearhead import LLM, ContextLengthError, Document, RequestError

LONG_TEXT = "a " * 300


def test_embed_returns_one_row_per_input(tmp_path):
    with LLM(create_embedder(tmp_path, {}), threads=1) as llm:
        result = llm.embed(np.array([*TEXTS, LONG_TEXT]), truncate=True)
        assert (result.embeddings.shape, result.embeddings.dtype) == ((len(TEXTS) + 1, HIDDEN_SIZE), np.float32)
        assert result.truncated == [False] * len(TEXTS) + [True]
        from_ids = llm.embed(input=np.array(llm.tokenize(prompt=TEXTS[0]).tokens), encoding_format="float")
        assert np.array_equal(from_ids.embeddings, llm.embed(TEXTS[0]).embeddings)
        with pytest.raises(ContextLengthError) as raised:
            llm.embed(["a", LONG_TEXT])
        assert raised.value.param == "input.1"
        with pytest.raises(RequestError, match="supports /v1/embeddings"):
            llm.generate(prompt="a")


def test_rerank_and_classify_return_typed_results(tmp_path):
    documents = [*TEXTS, LONG_TEXT]
    with LLM(create_classifier(tmp_path, id2label={0: "relevant"}), threads=1) as llm:
        results = llm.rerank("A name", documents, return_documents=True).results
        labels = llm.classify([("A name", text) for text in documents], truncate=True).results
    assert sorted(item.index for item in results) == list(range(len(documents)))
    for item in results:
        assert (item.document, item.truncated) == (Document(documents[item.index]), item.index == len(TEXTS))
        (label,) = labels[item.index]
        assert (label.label, label.score) == ("relevant", pytest.approx(item.relevance_score, abs=1e-5))


@pytest.mark.parametrize(
    ("family", "kind", "fields"), [("bert", "", {"text_pair": "is bound"}), ("t5", "cross.", {"output": "is bound"})]
)
def test_notebook_draws_every_weight_under_its_labels(tmp_path, family, kind, fields):
    with LLM(create_encoder_checkpoint(tmp_path, family), threads=1) as llm:
        result = llm.attention(prompt="The name of an object", heads=[f"{kind}1.0"], **fields)
        stats_html = llm.attention(prompt="The name of an object", stats=["entropy"], **fields)._repr_html_()
    html = result._repr_html_()
    assert re.findall(r'<td title="([^"]+)"', html) == [f"{weight:.3g}" for weight in result.weights.flat]
    assert result.weights.all()
    assert (html.count('<th class="col'), html.count("<tr>") - 1) == (len(result.cols), len(result.rows))
    assert f"<b>{kind}1.0</b>" in html
    assert re.findall(r"<tr><th>([^<]+)</th>", stats_html) == [f"{kind}0", f"{kind}1"]
