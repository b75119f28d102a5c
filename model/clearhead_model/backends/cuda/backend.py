"""The Triton backend. No op waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...config import ModelConfig, Stack
from ...loader.weights import Linear, Norm
from ...params import SamplingMetadata
from ...runner.input_batch import Chunk, EncodedSource, InputBatch, SourceChunk
from ...upload import upload_list
from ..base import GPU_ATTENTION_BLOCK_SIZE, Capacity, Forward, Role
from .capture import CaptureRecorder
from .device import DeviceProperties
from .graph_runner import GraphRunner, KernelLaunch, select_variants
from .metadata import find_bucket, list_buckets
from .recorder import DeviceLinear, ForwardRecorder
from .sampler import SamplingRecorder


class StepShape(NamedTuple):
    """The key of a graph of the forward pass."""

    stack: Stack
    bucket: int
    is_decode: bool  # every chunk is one token of the decoder


class TritonBackend(ForwardRecorder):
    """The ops of the layer loop are inherited: they only record launches, which `run_forward` replays."""

    attention_block_size = GPU_ATTENTION_BLOCK_SIZE

    def __init__(
        self, config: ModelConfig, capacity: Capacity, properties: DeviceProperties, dtype: torch.dtype
    ) -> None:
        super().__init__(config, capacity, properties, dtype)
        self.capacity, self.device, self.graphs = capacity, properties.device, GraphRunner(properties)
        self.buckets = list_buckets(capacity.max_num_batched_tokens)
        self.logit_buckets = list_buckets(capacity.max_logit_rows)
        self.sampling = SamplingRecorder(config.vocab_size, capacity.max_logit_rows, self.device)
        self.capture = CaptureRecorder(self, capacity.max_num_seqs)
        self._logit_rows: Sequence[int] = ()

    def copy_table(self, table: Tensor) -> Tensor:
        return table.to(self.device, torch.float32, copy=True).contiguous()

    def pack_linear(self, layer: Linear, role: Role, /) -> DeviceLinear:
        def order_rows(tensor: Tensor) -> Tensor:
            return torch.stack(tensor.chunk(2), 1).flatten(0, 1) if layer.is_gated else tensor

        weight = order_rows(layer.weight.to(self.device, self.dtype, copy=True)).contiguous()
        bias = None if layer.bias is None else self.copy_table(order_rows(layer.bias))
        if norm := layer.norm:
            norm = Norm(self.copy_table(norm.weight), None if norm.bias is None else self.copy_table(norm.bias))
        return DeviceLinear(weight, bias, norm, layer.activation, layer.is_gated, role)

    def get_tied_embedding(self, head: DeviceLinear) -> DeviceLinear:
        return head

    def run_forward(self, forward: Forward, batch: InputBatch, layer_count: int) -> Tensor:
        bucket = find_bucket(self.buckets, len(batch.token_ids))
        shape = StepShape(batch.stack, bucket, batch.stack == "decoder" and len(batch.token_ids) == len(batch.chunks))
        self.upload_batch(batch, shape)
        if layer_count < self.config.count_layers(batch.stack):  # a graph per layer count would be too many graphs
            self.graphs.launch_kernels(self.record_forward(forward, shape, layer_count))
        else:
            self.graphs.replay_graph(shape, partial(self.record_forward, forward, shape))
        return self.hidden_states

    def record_forward(self, forward: Forward, shape: StepShape, layer_count: int | None = None) -> list[KernelLaunch]:
        """Without a `layer_count`, record the whole pass."""
        run_ops = partial(forward, shape.stack, layer_count or self.config.count_layers(shape.stack) + 1)
        return self.record_launches(run_ops, shape.bucket, shape.is_decode)

    def upload_batch(self, batch: InputBatch, shape: StepShape) -> None:
        _, bucket, is_decode = shape
        group_size = self.config.num_attention_heads // self.config.num_key_value_heads
        tile_tokens = 1 if is_decode else self.select_attention_tile(bucket, is_decode).block_m // group_size
        self.batch = batch
        self.metadata.upload_batch(batch, bucket, tile_tokens)

    def compute_logits(self, x: Tensor, rows: Sequence[int], head: DeviceLinear) -> Tensor:
        if rows != self._logit_rows:  # consecutive decode steps select the same rows
            upload_list(rows, self.logit_row_indices)
            self._logit_rows = list(rows)
        bucket = find_bucket(self.logit_buckets, len(rows))
        self.graphs.replay_graph(bucket, partial(self.record_logits, head, bucket))
        return self.outputs["head"][: len(rows), : self.config.vocab_size]

    def record_logits(self, head: DeviceLinear, bucket: int) -> list[KernelLaunch]:
        return self.record_launches(partial(self.apply_linear, self.hidden_states, head), bucket, is_decode=True)

    def sample_tokens(self, logits: Tensor, metadata: Sequence[SamplingMetadata], /) -> Tensor:
        upload_list(list(chain.from_iterable(metadata)), self.sampling.metadata)
        token_ids = torch.empty(len(metadata), dtype=torch.int64, device=self.device)
        self.graphs.launch_kernels(self.sampling.record_sampling(logits, token_ids))
        return token_ids

    def compute_logprobs(self, logits: Tensor, token_ids: Tensor, top_count: int, /) -> tuple[Tensor, Tensor]:
        ids, logprobs = token_ids.new_empty(len(logits), 1 + top_count), logits.new_empty(len(logits), 1 + top_count)
        self.graphs.launch_kernels(self.sampling.record_logprobs(logits, token_ids, ids, logprobs))
        return ids, logprobs

    def compute_attention_weights(self, chunk_index: int, heads: NDArray[np.int64], positions: Sequence[int]) -> Tensor:
        launch, scores = self.capture.record_scores(self.batch, chunk_index, heads, positions)
        self.graphs.launch_kernels([launch])
        return scores.softmax(-1)

    def sum_attention_spans(self, spans: Mapping[int, Sequence[int]]) -> Tensor:
        launch, sums = self.capture.record_span_sums(self.batch, spans)
        self.graphs.launch_kernels([launch])
        return sums

    def record_event(self) -> Callable[[], None]:
        event = torch.cuda.Event() if self.device.type == "cuda" else torch.cpu.Event()  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize

    def list_step_shapes(self) -> list[StepShape]:
        max_decode_bucket = find_bucket(self.buckets, self.capacity.max_num_seqs)
        shapes = [StepShape("encoder", bucket, False) for bucket in self.buckets]
        shapes += [StepShape("decoder", bucket, True) for bucket in self.buckets if bucket <= max_decode_bucket]
        shapes += [StepShape("decoder", bucket, False) for bucket in self.buckets[1:]]
        return [shape for shape in shapes if shape.stack in self.config.stacks]

    def _upload_dummy_batch(self, shape: StepShape) -> None:
        """Upload a batch of one token, whose keys and values are in page 0."""
        source = EncodedSource([0], 1) if self.config.architecture == "encoder-decoder" else None
        chunk = SourceChunk([0], 0, [0]) if shape.stack == "encoder" else Chunk([0], 0, [0], source=source)
        self.upload_batch(InputBatch([chunk], []), shape)

    def _record_dummy_captures(self) -> list[KernelLaunch]:
        """Return a launch of each kernel that can read attention from the dummy batch."""
        layers = [self.config.attention_layers[kind].start for kind in self.metadata.work_lists]
        launches = [self.capture.record_scores(self.batch, 0, np.array([[layer, 0]]), [0])[0] for layer in layers]
        if self.config.architecture == "decoder":
            launches.append(self.capture.record_span_sums(self.batch, {0: [0, 1]})[0])
        return launches

    def list_launches(self, forward: Forward, head: DeviceLinear | None) -> list[KernelLaunch]:
        """Return a launch of every kernel variant that requests can need."""
        launches: list[KernelLaunch] = []
        for shape in self.list_step_shapes():
            self._upload_dummy_batch(shape)
            launches += self.record_forward(forward, shape) + self._record_dummy_captures()
        if head:
            for bucket in self.logit_buckets:
                launches += self.record_logits(head, bucket)
            logits, token_ids = self.outputs["head"][:1], self.previous_token_ids[None]
            launches += self.sampling.record_sampling(logits, token_ids)
            launches += self.sampling.record_logprobs(logits, token_ids, token_ids, logits)
        return select_variants(launches)

    def warm_up(self, forward: Forward, head: DeviceLinear | None, thread_count: int) -> None:
        """Compile every kernel and capture every graph, so that no request waits for either. It overwrites page 0."""
        self.graphs.compile_kernels(self.list_launches(forward, head), thread_count)
        for shape in self.list_step_shapes():
            self._upload_dummy_batch(shape)
            self.graphs.replay_graph(shape, partial(self.record_forward, forward, shape))
            self.graphs.launch_kernels(self._record_dummy_captures())
        if head:
            for bucket in self.logit_buckets:
                logits = self.compute_logits(self.hidden_states, [0] * bucket, head)[:1]
            token_ids = self.sample_tokens(logits, [SamplingMetadata(0.0, 1, 1.0, 0.0, 0.0)])
            self.compute_logprobs(logits, token_ids.clamp(min=0), 1)
        self.record_event()()
