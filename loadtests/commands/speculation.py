"""`speculation`: Clearhead and llama.cpp, each with and without speculative decoding, on natural and synthetic text."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, islice

import httpx
from prometheus_client.parser import text_string_to_metric_families
from typer import BadParameter

from .. import options
from ..client import Api, Endpoint
from ..corpus import Corpus, generate_unique_texts, load_corpus
from ..prose import PromptSampler
from ..report import format_median, format_ratio, print_progress, print_table
from ..rounds import alternate_targets
from ..servers import CpuAllocation, start_clearhead, start_llama_cpp
from ..workloads import STANDARD_WORKLOADS, Workload, parse_workload

CLEARHEAD = "Clearhead"
MAX_CHAT_TOKENS = 384
LLAMA_NGRAM_FLAGS = "--spec-type", "ngram-simple"
WORKLOADS = {
    "single": STANDARD_WORKLOADS["single"],
    "chat": Workload("chat", 1, 6, MAX_CHAT_TOKENS, 128, {"ignore_eos": False}),
    "summary": Workload("summary", 1, 4, MAX_CHAT_TOKENS, 128, {"ignore_eos": False, "temperature": 0}),
    # Almost uniform over the vocabulary, so the output never repeats.
    "random": replace(
        STANDARD_WORKLOADS["single"], name="random", extra_fields={"temperature": 100, "top_k": 0, "top_p": 1}
    ),
}


def generate_prompts(workload: Workload, prompt_sampler: PromptSampler, corpus: Corpus) -> Iterator[list[int]]:
    if workload.name not in ("chat", "summary"):
        yield from (prompt_sampler.sample_prompt(workload.prompt_length) for _ in count())
    summaries = [f"{paragraph}\n\nSummarize the text above." for paragraph in corpus.paragraphs]
    for text in generate_unique_texts(corpus.sentences if workload.name == "chat" else summaries):
        messages = [{"role": "user", "content": text}]
        chat = prompt_sampler.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if len(token_ids := prompt_sampler.encode_text(str(chat))) <= workload.prompt_length:
            yield token_ids


def read_token_counts(url: str) -> list[float]:
    """Return the generated, drafted and accepted tokens so far."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return [values[f"clearhead_{name}_tokens_total"] for name in ("generated", "draft", "accepted_draft")]


def measure_workload(
    workload: Workload, prompts: Iterator[list[int]], endpoints: dict[str, Endpoint], round_count: int
) -> list[str]:
    """Return the workload's table row. In a round, every target gets the same prompts and seed."""
    warm_up, *rounds = (list(islice(prompts, workload.request_count)) for _ in range(1 + round_count))
    for endpoint in endpoints.values():
        endpoint.run_workload(replace(workload, output_length=4), warm_up[: workload.client_count][:16])
    rates: dict[str, list[float]] = {name: [] for name in endpoints}
    counts_before = read_token_counts(endpoints[CLEARHEAD].url)
    for round_index, name in alternate_targets(endpoints, round_count):
        seeded = replace(workload, extra_fields=workload.extra_fields | {"seed": round_index})
        rates[name].append(rate := endpoints[name].run_workload(seeded, rounds[round_index]).tokens_per_second)
        print_progress(f"{workload.name}, round {round_index + 1}, {name}: {rate:,.1f} tokens/s")
    generated, drafted, accepted = (
        after - before for after, before in zip(read_token_counts(endpoints[CLEARHEAD].url), counts_before, strict=True)
    )
    own_rates = rates.pop(CLEARHEAD)
    return [
        workload.name,
        format_median(own_rates),
        f"{generated / (generated - accepted):.2f}",
        f"{accepted:,.0f} of {drafted:,.0f}",
        *(f"{format_median(other)}: {format_ratio(own_rates, other)}" for other in rates.values()),
    ]


def measure_speculation(
    workloads: options.Workloads = None,
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    round_count: options.RoundCount = 3,
    thread_count: options.ThreadCount = None,
    data: options.DataFile = None,
    llama_server: options.LlamaServer = None,
    gguf: options.Gguf = None,
) -> None:
    """Measure speculative decoding. The default workloads are single, chat, summary and random."""
    if gguf and not llama_server:
        raise BadParameter("--gguf needs --llama-server")
    selected = [WORKLOADS.get(name) or parse_workload(name) for name in workloads or WORKLOADS]
    prompt_sampler, cpu, corpus = PromptSampler(model), CpuAllocation(thread_count), load_corpus(data)
    with ExitStack() as stack:
        endpoints = {
            name: Endpoint(stack.enter_context(start_clearhead(model, cpu, "--dtype", dtype, flag)).url)
            for name, flag in ((CLEARHEAD, "--speculation"), ("without speculation", "--no-speculation"))
        }
        if llama_server and gguf:
            for name, flags in ("llama.cpp", ()), ("llama.cpp with n-grams", LLAMA_NGRAM_FLAGS):
                server = stack.enter_context(start_llama_cpp(llama_server, gguf, cpu, selected, *flags))
                endpoints[name] = Endpoint(server.url, Api.LLAMA_CPP)
        table_rows = [
            measure_workload(workload, generate_prompts(workload, prompt_sampler, corpus), endpoints, round_count)
            for workload in selected
        ]
    columns = ["workload", "tokens/s", "tokens per step", "accepted drafts", *list(endpoints)[1:]]
    print_table(f"{model}, dtype {dtype}, threads {cpu.thread_count}, rounds {round_count}", columns, table_rows)
