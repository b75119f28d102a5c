"""A roofline bound on tokens/s: the minimum work of a dense forward pass, at the best measured hardware rates."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .hardware_rates import measure_peak_ops, measure_read_bandwidth
from .workloads import Workload

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}
PACKED_BF16_BYTES = 1.5  # per weight, in the CPU kernels' packed format


class Roofline:
    def __init__(self, model: str, dtype: str, thread_count: int) -> None:
        config = AutoConfig.from_pretrained(model)
        stored_bytes = (config.dtype or torch.float32).itemsize
        with torch.device("meta"):
            hf_model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        modules = [module for module in hf_model.base_model.modules() if not isinstance(module, torch.nn.Embedding)]
        weights = [weight for module in modules for weight in module.parameters(recurse=False) if weight.ndim == 2]
        self.layer_count: int = config.num_hidden_layers
        self.layer_weight_count: float = sum(weight.numel() for weight in weights) / self.layer_count
        self.lm_head_weight_count: int = config.vocab_size * config.hidden_size
        head_count = config.num_attention_heads
        self.query_size: int = head_count * (getattr(config, "head_dim", None) or config.hidden_size // head_count)
        self.sliding_window: int = getattr(config, "sliding_window", None) or config.max_position_embeddings
        self.element_bytes = DTYPE_BYTES.get(dtype, stored_bytes)
        bytes_per_weight = (
            PACKED_BF16_BYTES
            if self.element_bytes == 2 and config.dtype == torch.bfloat16
            else min(self.element_bytes, stored_bytes)
        )
        self.weight_bytes = int(
            (self.layer_count * self.layer_weight_count + self.lm_head_weight_count) * bytes_per_weight
        )
        self.thread_count = thread_count
        self.bandwidth = self.peak_ops = 0.0

    def measure_hardware(self) -> None:
        """Keep the maximum of all measurements, because contention can only lower them."""
        self.bandwidth = max(self.bandwidth, measure_read_bandwidth(self.weight_bytes, self.thread_count))
        self.peak_ops = max(self.peak_ops, measure_peak_ops(self.element_bytes, self.thread_count))

    def count_layer_ops(self, positions: range) -> float:
        key_count = sum(min(position + 1, self.sliding_window) for position in positions)
        return 2 * self.layer_weight_count * len(positions) + 4 * self.query_size * key_count

    def compute_max_rate(self, workload: Workload) -> float:
        prompt_length, output_length = workload.prompt_length, workload.output_length
        # Prefill can skip the last layer, and the LM head runs once per output token.
        prefill_ops = (self.layer_count - 1) * self.count_layer_ops(range(prompt_length))
        decode_ops = (
            self.layer_count * self.count_layer_ops(range(prompt_length, prompt_length + output_length - 1))
            + 2 * self.lm_head_weight_count * output_length
        )
        compute_seconds = workload.request_count * (prefill_ops + decode_ops) / self.peak_ops
        # A client's tokens are sequential, and each needs one read of all weights.
        weight_read_seconds = self.weight_bytes / self.bandwidth
        request_seconds = (
            max(prefill_ops / self.peak_ops, weight_read_seconds) + (output_length - 1) * weight_read_seconds
        )
        client_seconds = request_seconds * max(1, workload.request_count / workload.client_count)
        return workload.request_count * output_length / max(compute_seconds, client_seconds)
