"""The tasks that the served model can do, and the error for any other."""

from dataclasses import dataclass
from typing import Literal

from clearhead_model.config import ArchitectureType
from clearhead_model.pooled_heads import Classifier, Embedder

from ..errors import RequestError

Capability = Literal["generate", "embed", "rerank", "classify"]

ROUTES: dict[Capability, str] = {
    "generate": "/generate, /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/classify",
}
REQUIREMENTS: dict[Capability, str] = {
    "generate": "generation needs a decoder or an encoder-decoder",
    "embed": "embeddings need an encoder without a sequence classification head",
    "rerank": "reranking needs a cross-encoder, which is a sequence classifier with one label",
    "classify": "classification needs an encoder with a sequence classification head",
}


@dataclass(frozen=True)
class Capabilities:
    description: str  # of the model
    supported: tuple[Capability, ...]

    def check_support(self, capability: Capability) -> None:
        if capability not in self.supported:
            routes = ", ".join(ROUTES[name] for name in self.supported)
            raise RequestError(
                f"{REQUIREMENTS[capability]}, but the served model is {self.description}: "
                f"it supports {routes} and /attention",
                "model",
                "unsupported_route",
            )


def find_capabilities(architecture: ArchitectureType, head: Embedder | Classifier | None) -> Capabilities:
    if head is None:
        return Capabilities("a decoder" if architecture == "decoder" else "an encoder-decoder", ("generate",))
    if isinstance(head, Embedder):
        return Capabilities("an encoder without a sequence classification head", ("embed",))
    if len(head.labels) == 1:
        return Capabilities("an encoder that scores pairs (a cross-encoder)", ("rerank", "classify"))
    return Capabilities(f"an encoder that classifies sequences with {len(head.labels)} labels", ("classify",))
