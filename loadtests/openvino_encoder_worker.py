"""Run an encoder on OpenVINO: a feature extractor with mean pooling, or a sequence classifier."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]

from .encoder_worker import EncoderWorker
from .workers import serve_calls

PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class OpenVinoEncoder(EncoderWorker):
    def __init__(self, directory: str, model_directory: str, dtype: str, thread_count: int) -> None:
        super().__init__(model_directory, thread_count)
        if dtype not in PRECISIONS:
            raise SystemExit(f"OpenVINO is compared at dtype {' or '.join(PRECISIONS)}, got {dtype!r}")
        self.core, self.precision = openvino.Core(), PRECISIONS[dtype]
        self.model = self.core.read_model(Path(directory, "openvino_model.xml"))
        self.input_names = [port.any_name for port in self.model.inputs]

    def load_engine(self, stream_count: int) -> Any:
        properties = {
            "INFERENCE_NUM_THREADS": self.thread_count,
            "INFERENCE_PRECISION_HINT": self.precision,
            "NUM_STREAMS": str(stream_count),
        }
        compiled_model = self.core.compile_model(self.model, "CPU", properties)
        return [compiled_model.create_infer_request() for _ in range(stream_count)]

    def get_description(self) -> str:
        precision = self.get_engine(1)[0].get_compiled_model().get_property("INFERENCE_PRECISION_HINT")
        return f"OpenVINO {openvino.get_version().split('-')[0]} in {precision.get_type_name()}"

    def pad_inputs(self, encodings: list[Any]) -> dict[str, Any]:
        length = max(map(len, encodings))
        return {
            name: np.array([getattr(item, ENCODING_FIELDS[name]) + [0] * (length - len(item)) for item in encodings])
            for name in self.input_names
        }

    def run_batch(self, engine: Any, encodings: list[Any], batch_size: int, output_length: int) -> list[Any]:
        order = sorted(range(len(encodings)), key=lambda index: len(encodings[index]))
        chunks = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        outputs: list[Any] = [None] * len(encodings)
        # Stream i runs every chunk i modulo the stream count. It is collected just before its next chunk starts.
        for chunk_index in range(len(chunks) + len(engine)):
            request = engine[chunk_index % len(engine)]
            if chunk_index >= len(engine):
                request.wait()
                for index, row in zip(chunks[chunk_index - len(engine)], request.output_tensors[0].data, strict=True):
                    outputs[index] = row[: len(encodings[index])].mean(0) if row.ndim == 2 else row.copy()
            if chunk_index < len(chunks):
                # The synchronous call saves a single stream the handover to another thread.
                start_inference = request.infer if len(engine) == 1 else request.start_async
                start_inference(self.pad_inputs([encodings[index] for index in chunks[chunk_index]]))
        return outputs


if __name__ == "__main__":
    serve_calls(OpenVinoEncoder)
