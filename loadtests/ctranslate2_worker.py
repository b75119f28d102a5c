"""Run an encoder-decoder on CTranslate2: greedy, with the checkpoint's forced first token and repetition rule."""

import json
from pathlib import Path
from typing import Any

import ctranslate2  # type: ignore[import-not-found]
import numpy as np

from .encoder_worker import EncoderWorker
from .workers import serve_calls


class CTranslate2Translator(EncoderWorker):
    def __init__(self, directory: str, model_directory: str, dtype: str, thread_count: int) -> None:
        super().__init__(model_directory, thread_count)
        if dtype not in (dtypes := ctranslate2.get_supported_compute_types("cpu")):
            raise SystemExit(f"CTranslate2 supports dtype {', '.join(sorted(dtypes))} on this CPU, got {dtype!r}")
        self.directory, self.dtype = directory, dtype
        settings_path = Path(model_directory, "generation_config.json")
        settings = json.loads(settings_path.read_bytes()) if settings_path.exists() else {}
        first_token_id = settings.get("forced_bos_token_id")
        self.forced_tokens = [] if first_token_id is None else [self.tokenizer.id_to_token(first_token_id)]
        self.no_repeat_ngram_size = settings.get("no_repeat_ngram_size", 0)

    def load_engine(self, stream_count: int) -> Any:
        threads = {"inter_threads": stream_count, "intra_threads": self.thread_count // stream_count}
        return ctranslate2.Translator(self.directory, compute_type=self.dtype, **threads)

    def get_description(self) -> str:
        return f"CTranslate2 {ctranslate2.__version__} in {self.get_engine(1).compute_type}"

    def run_batch(self, engine: Any, encodings: list[Any], batch_size: int, output_length: int) -> list[Any]:
        results = engine.translate_batch(  # it sorts by length
            [encoding.tokens for encoding in encodings],
            target_prefix=[self.forced_tokens] * len(encodings) if self.forced_tokens else None,
            max_batch_size=batch_size,
            beam_size=1,
            min_decoding_length=output_length,
            max_decoding_length=output_length,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
        )
        return [np.array([self.tokenizer.token_to_id(token) for token in result.hypotheses[0]]) for result in results]


if __name__ == "__main__":
    serve_calls(CTranslate2Translator)
