"""The requests and responses of embeddings (OpenAI's), reranking (Cohere's and Jina's) and classification."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from ..errors import RequestError
from .native import Count, InterventionOptions, ModelName, Name, RequestModel, TokenIds
from .openai import OpenAIBaseModel

MAX_INPUTS = 2048
INPUT_LIMITS = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)


class PoolingOptions(InterventionOptions):
    model: ModelName = None
    truncate: bool = Field(False, description="Cut an input that exceeds the model's limit, instead of refusing it.")


class EmbeddingRequest(PoolingOptions, OpenAIBaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A cat sleeps.", "Eine Katze schläft."]}]})
    ignored_fields = frozenset({"user"})

    input: str | Annotated[list[str], INPUT_LIMITS] | TokenIds | Annotated[list[TokenIds], INPUT_LIMITS]
    encoding_format: Literal["float", "base64"] = Field("float", description="base64 is of little-endian float32.")
    dimensions: Count | None = Field(None, description="Keep this many leading values.")
    prompt_name: Name | None = Field(None, description="A prompt of the checkpoint, which is prepended to each text.")

    @field_validator("input", mode="before")
    @classmethod
    def _check_input_count(cls, value: object) -> object:
        """Otherwise, the error would be that of the union's branch for token IDs."""
        if isinstance(value, list) and len(value) > MAX_INPUTS and not isinstance(value[0], int):
            raise RequestError(f"input has {len(value)} items, and the limit is {MAX_INPUTS}: split the list", "input")
        return value


class Document(RequestModel):
    model_config = ConfigDict(extra="ignore")  # Cohere's documents may carry other fields

    text: str


class RerankRequest(PoolingOptions, OpenAIBaseModel):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "Where is Paris?", "documents": ["Cats purr.", "It is in France."]}]}
    )
    ignored_fields = frozenset({"priority"})
    ignored_values: ClassVar = {"rank_fields": [["text"]], "max_chunks_per_doc": [1], "relevant_spans": []}

    query: str
    documents: Annotated[list[str | Document], INPUT_LIMITS]
    top_n: Count | None = Field(None, description="Return only this many results.")
    return_documents: bool = False
    raw_scores: bool = Field(False, description="Return logits instead of their sigmoid.")
    max_tokens_per_doc: Count | None = None
    truncate: bool = Field(True, description="false refuses a document that would be cut.")


class TextPair(RequestModel):
    text: str
    text_pair: str | None = None


ClassifyItem = str | TextPair | Annotated[list[str], Field(min_length=2, max_length=2)]


class ClassifyRequest(PoolingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A fine film.", "A dull one."]}]})

    input: str | TextPair | Annotated[list[ClassifyItem], INPUT_LIMITS] = Field(
        description='A text, or a list of texts and pairs. A pair is ["a", "b"] or {"text": "a", "text_pair": "b"}.'
    )
    raw_scores: bool = Field(False, description="Return logits.")


# The responses are only for the OpenAPI schema.


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    truncated: bool = False


class EmbeddingResponse(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    truncated: bool = False
    document: Document | None = None


class RerankResponse(BaseModel):
    model: str
    results: list[RankedDocument] = Field(description="Best first.")
    usage: PoolingUsage


class LabelScore(BaseModel):
    label: str
    score: float


class ClassifyResponse(BaseModel):
    model: str
    results: list[list[LabelScore]] = Field(description="One list per input, best first.")
    usage: PoolingUsage
