"""The Triton backend without kernel launches, for measuring the host's cost per token. It needs no GPU.

`python -m loadtests.null_backend` takes the arguments of `clearhead`, and serves random tokens with this backend.
"""

from collections.abc import Iterable, Sequence
from unittest.mock import patch

import torch
from torch import Tensor

from clearhead_model.backends.base import Capacity
from clearhead_model.backends.cuda.backend import TritonBackend
from clearhead_model.backends.cuda.device import DeviceProperties
from clearhead_model.backends.cuda.graph_runner import GraphRunner, KernelLaunch
from clearhead_model.backends.registry import BackendConfig
from clearhead_model.loader.checkpoint import WeightSource
from clearhead_model.models.transformer import Transformer
from clearhead_model.params import SamplingMetadata
from clearhead_model.runner.model_runner import ModelRunner

# The buffers are never written.
CAPACITY = Capacity(max_model_len=2048, page_count=8192, max_num_batched_tokens=4096, max_logit_rows=256)


class NullGraphRunner(GraphRunner):
    def launch_kernels(self, launches: Iterable[KernelLaunch]) -> None:
        pass


class NullBackend(TritonBackend):
    def sample_tokens(self, logits: Tensor, metadata: Sequence[SamplingMetadata], /) -> Tensor:
        return super().sample_tokens(logits, metadata).random_(logits.shape[1])


def load_null_runner(source: WeightSource) -> ModelRunner:
    torch.set_num_threads(1)
    backend = NullBackend(source.config, CAPACITY, DeviceProperties(torch.device("cpu")), torch.bfloat16)
    backend.graphs = NullGraphRunner(backend.properties)
    backend.capture.span_sums.uniform_()
    return ModelRunner(Transformer(source, backend), CAPACITY)


if __name__ == "__main__":
    from clearhead_service.cli import main

    with patch.object(BackendConfig, "load_model", lambda backend_config, *_: load_null_runner(backend_config.source)):
        main()
