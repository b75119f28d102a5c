"""Runs in CLIENTS_VENV: `python encoder_libraries.py FUNCTION ARGUMENTS_JSON` prints that function's result as JSON."""

import json
import sys


def encode_texts(model, texts, options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model, device="cpu").encode(texts, **options).tolist()


def save_model(model, directory):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(model, device="cpu").save(directory, create_model_card=False)


def score_pairs(model, pairs):
    from sentence_transformers import CrossEncoder
    from torch.nn import Identity

    return CrossEncoder(model, device="cpu").predict(pairs, activation_fn=Identity()).tolist()


def rerank_with_cohere(url, model, query, documents):
    import cohere

    fields = {"model": model, "query": query, "documents": documents}
    responses = (
        cohere.Client("none", base_url=url).rerank(return_documents=True, **fields),
        cohere.ClientV2("none", base_url=url).rerank(max_tokens_per_doc=4096, **fields),
    )
    return [[item.dict(exclude_none=True) for item in response.results] for response in responses]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
