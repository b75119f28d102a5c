"""What the peers of encoders and encoder-decoders share. It runs in their environment, without Clearhead."""

from abc import ABC, abstractmethod
from pathlib import Path
from time import perf_counter
from typing import Any

from tokenizers import Tokenizer


class EncoderWorker(ABC):
    def __init__(self, model_directory: str, thread_count: int) -> None:
        self.tokenizer = Tokenizer.from_file(str(Path(model_directory, "tokenizer.json")))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.thread_count = thread_count
        self.engines: dict[int, Any] = {}  # by stream count

    @abstractmethod
    def load_engine(self, stream_count: int) -> Any: ...

    @abstractmethod
    def get_description(self) -> str:
        """Return the peer's name and version, and the precision in effect, which depends on the processor."""

    @abstractmethod
    def run_batch(self, engine: Any, encodings: list[Any], batch_size: int, output_length: int) -> list[Any]:
        """Return one NumPy array per encoding, in order."""

    def get_engine(self, stream_count: int) -> Any:
        if stream_count not in self.engines:
            self.engines[stream_count] = self.load_engine(stream_count)
        return self.engines[stream_count]

    def time_batches(
        self, batches: list[list[Any]], batch_size: int, stream_count: int, output_length: int
    ) -> dict[str, Any]:
        """The time includes tokenization, as Clearhead's does."""
        engine, outputs, token_count = self.get_engine(stream_count), [], 0
        start = perf_counter()
        for batch in batches:
            encodings = self.tokenizer.encode_batch([item if isinstance(item, str) else tuple(item) for item in batch])
            outputs += self.run_batch(engine, encodings, batch_size, output_length)
            token_count += sum(map(len, encodings))
        seconds = perf_counter() - start
        return {
            "seconds": seconds,
            "outputs": [output.tolist() for output in outputs],
            "input_token_count": token_count,
        }
