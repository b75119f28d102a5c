"""The forward pass, written once for every architecture, stack and backend."""

from torch import Tensor

from ..backends.base import Backend
from ..config import Stack
from ..loader.checkpoint import WeightSource
from ..loader.weights import Linear, read_embedding, read_head
from ..runner.input_batch import InputBatch
from .encoder_outputs import MaskTransform
from .stack import StackLoader


class Transformer[Packed]:
    def __init__(self, source: WeightSource, backend: Backend[Packed]) -> None:
        self.config, self.backend = source.config, backend
        self.stacks = {stack: StackLoader(source, backend, stack).load_stack() for stack in self.config.stacks}
        self.head: Packed | None = None
        self.mask_transform: MaskTransform | None = None
        token_table, tied_embedding = read_embedding(source), None
        if self.config.has_lm_head:
            head = read_head(source)
            self.head = backend.pack_linear(head, "head")
            tied_embedding = backend.get_tied_embedding(self.head) if head.weight.equal(token_table) else None
            if names := source.architecture.head_transform:
                self.mask_transform = MaskTransform(source, names, backend.copy_table)
        self.embedding = tied_embedding or backend.pack_linear(Linear(token_table), "embedding")

    def forward(self, stack: Stack, layer_count: int) -> Tensor:
        """Return the residual stream, [rows, hidden_size]. Pre-norms and activations are fused into the linear layers.

        The pass exits once `layer_count` layers have their queries, keys and values, which is all that attention
        capture and later tokens need. A `layer_count` above the stack's runs the whole pass.
        """
        backend, weights = self.backend, self.stacks[stack]
        x = self._normalize(backend.embed_tokens(self.embedding, weights.position_table), weights.embedding_norm)
        for number, layer in enumerate(weights.layers, 1):
            attention = layer.attention
            qkv = backend.apply_linear(x, attention.projection)
            queries = backend.apply_rope_and_store_kv(qkv, attention.index, attention.qk_norm_weights)
            if number == layer_count:
                if weights.position_bias is not None:  # a backend takes the bias of a layer's maps from this op
                    backend.compute_attention(queries, attention.index, weights.position_bias)
                return x
            attn_output = backend.compute_attention(queries, attention.index, weights.position_bias)
            intermediate = backend.apply_linear(x, layer.up) if self.config.parallel_residual else None
            x = self._normalize(backend.apply_linear(attn_output, attention.out, add_to=x), attention.post_norm)
            if cross := layer.cross_attention:
                queries = backend.store_cross_queries(backend.apply_linear(x, cross.projection), cross.index)
                attn_output = backend.compute_attention(queries, cross.index, None)
                x = self._normalize(backend.apply_linear(attn_output, cross.out, add_to=x), cross.post_norm)
            if intermediate is None:
                intermediate = backend.apply_linear(x, layer.up)
            x = self._normalize(backend.apply_linear(intermediate, layer.down, add_to=x), layer.post_norm)
        x = self._normalize(x, weights.final_norm)
        if stack == "encoder" and "decoder" in self.stacks:
            self._project_source(x)
        return x

    def _normalize(self, x: Tensor, norm_weights: Tensor | None) -> Tensor:
        return x if norm_weights is None else self.backend.apply_norm(x, norm_weights)

    def _project_source(self, x: Tensor) -> None:
        """Compute the keys and values of every cross-attention layer, once for all of the decoder's tokens."""
        for layer in self.stacks["decoder"].layers:
            if (cross := layer.cross_attention) and cross.source_projection:
                self.backend.store_cross_kv(self.backend.apply_linear(x, cross.source_projection), cross.index)

    def __call__(self, batch: InputBatch, layer_count: int) -> Tensor:
        return self.backend.run_forward(self.forward, batch, layer_count)

    def compute_logits(self, x: Tensor, rows: list[int]) -> Tensor:
        """Return [len(rows), vocab_size], which is valid until the next call."""
        assert self.head is not None, "config.has_lm_head is false"
        return self.backend.compute_logits(x, rows, self.head)
