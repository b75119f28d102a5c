"""Measure the most expensive accepted schemas, on Linux: `python tests/support/schema_costs.py [MODEL [MAX_TOKENS]]`.

It prints a line of JSON for each schema. Sizes are growth of the resident set, in bytes.
"""

import gc
import json
import re
import resource
import statistics
import sys
import time
from pathlib import Path
from random import Random

import numpy as np
from schema_cases import BOOLEAN, INTEGER, STRING, build_array, build_object, build_string, sample_tokens
from server_process import SMOL

from clearhead_model.loader.hub import fetch_checkpoint
from clearhead_service.grammar.compiler import GrammarCompiler
from clearhead_service.grammar.cost import estimate_matcher_bytes
from clearhead_service.resources import trim_heap
from clearhead_service.text.tokenizer import Tokenizer

ADDRESS_SPACE_BYTES = 2 << 30  # beyond what the imports have mapped


def build_schemas(words):
    def build_long_array(item):
        return build_array(item, minItems=100_000)

    def build_optional(names):
        return {"type": "object", "properties": dict.fromkeys(names, True)}

    ranges = {
        word: {"type": "number", "minimum": 1e6 / (n + 7), "maximum": 1e9 / (n + 7)} for n, word in enumerate(words)
    }
    return {
        "typical": build_object(
            name=build_string(maxLength=30), age=INTEGER, tags=build_array(STRING), size={"enum": ["S", "L"]}
        ),
        "counted pattern": build_string(pattern="^(a{90}){90}$"),
        "Unicode pattern": build_long_array(build_string(pattern=r"^\p{L}{1,1000}$")),
        "long const": {"const": " ".join(words * 3)[:60_000]},
        "forced const": {"const": " ".join(words)[:4000]},
        "large enum": build_long_array({"enum": words}),
        "long string": build_string(minLength=10**6, maxLength=10**7),
        "URLs": build_long_array(build_string(format="uri", minLength=1, maxLength=2083)),
        "nested minItems": build_long_array(build_long_array(build_long_array(BOOLEAN))),
        "multipleOf": build_long_array(INTEGER | {"multipleOf": 9973, "minimum": 123456789, "maximum": 987654321012}),
        "multipleOf twice": build_object(a=INTEGER | {"multipleOf": 9973}, b=INTEGER | {"multipleOf": 9967}),
        "required properties": build_object(**dict.fromkeys(words[:1300], STRING)),
        "optional properties": build_long_array(build_optional(words[:230])),
        "ranges": build_object(**dict(list(ranges.items())[:115])),
        "ambiguous anyOf": build_long_array({"anyOf": [build_optional([word]) for word in words[:50]]}),
    }


def read_status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def reset_peak_rss():
    """Reset the peak resident set size to the current size, and return it."""
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    return read_status_bytes("VmRSS")


def measure_schema(grammar_compiler, schema, preferences, max_tokens):
    # Sampled beforehand, so that the sampler's own arrays are not measured.
    tokens = list(
        sample_tokens(grammar_compiler.compile_schema(schema, "json_schema"), Random(0), preferences, max_tokens)
    )
    gc.collect()
    baseline, start_time = reset_peak_rss(), time.thread_time()
    grammar = grammar_compiler.compile_schema(schema, "json_schema")
    result = {
        "compile_seconds": time.thread_time() - start_time,
        "compile_bytes": read_status_bytes("VmHWM") - baseline,
    }
    reset_peak_rss()
    seconds = []
    for token in tokens:
        grammar.compute_bitmask()
        grammar.accept_token(token)
        seconds.append(grammar.mask_seconds)
    return result | {
        "matcher_bytes": read_status_bytes("VmHWM") - baseline,
        "estimate": estimate_matcher_bytes(schema, max_tokens),
        "median_mask_seconds": statistics.median(seconds),
        "max_mask_seconds": max(seconds),
    }


def main(model=SMOL, max_tokens="1000"):
    directory = fetch_checkpoint(model)
    tokenizer = Tokenizer(directory, json.loads((directory / "config.json").read_text())["vocab_size"])
    tokenizer.encode("start its threads", add_special_tokens=False)
    resource.setrlimit(resource.RLIMIT_AS, (read_status_bytes("VmSize") + ADDRESS_SPACE_BYTES,) * 2)
    grammar_compiler = GrammarCompiler(tokenizer, frozenset([tokenizer.eos_token_id]))
    grammar_compiler.compile_schema(BOOLEAN, "json_schema")

    token_bytes = tokenizer.token_bytes[: tokenizer.vocab_size]
    lengths = np.array(list(map(len, token_bytes)))
    preferences = np.array([lengths == 1, lengths > 12, [b'",' in piece for piece in token_bytes]])
    words = Random(0).sample([piece.decode() for piece in token_bytes if piece.isalpha() and len(piece) > 3], 4000)
    for name, schema in build_schemas(words).items():
        print(json.dumps({"name": name} | measure_schema(grammar_compiler, schema, preferences, int(max_tokens))))


if __name__ == "__main__":
    main(*sys.argv[1:])
