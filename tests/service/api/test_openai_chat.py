"""/v1/chat/completions, through the openai SDK and as raw HTTP, tested against transformers."""

import asyncio
import json

import openai
import pytest
from api_helpers import (
    CHAT_ROUTE,
    GREEDY,
    MESSAGES,
    PROMPT,
    compute_reference_logprobs,
    encode_chat,
    encode_text,
    generate_reference_text,
)
from server_process import SMOL, load_reference

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK warns on calls to /v1/completions


@pytest.mark.slow
def test_chat_matches_transformers_and_stops_at_eos(openai_client):
    (choice,) = openai_client.chat.completions.create(model=SMOL, messages=MESSAGES, temperature=0).choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == generate_reference_text(encode_chat(MESSAGES), 100)


def test_chat_logprobs_match_transformers(openai_client):
    (choice,) = openai_client.chat.completions.create(
        model=SMOL, messages=MESSAGES, logprobs=True, top_logprobs=3, **GREEDY
    ).choices
    entries, expected = choice.logprobs.content, compute_reference_logprobs(encode_chat(MESSAGES))[-1].topk(3)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert [top.token for top in entries[0].top_logprobs] == [
        load_reference(SMOL)[0].decode(token_id) for token_id in expected.indices
    ]
    assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_developer_role_content_parts_and_max_completion_tokens_are_aliases(openai_client):
    baseline = [{"role": "system", "content": "Be brief."}, *MESSAGES]
    aliased = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "name": "ada", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]},
    ]
    response = openai_client.chat.completions.create(
        model=SMOL, messages=aliased, temperature=0, max_completion_tokens=3
    )
    assert response.choices[0].message.content == generate_reference_text(encode_chat(baseline), 3)
    assert response.usage.prompt_tokens == len(encode_chat(baseline))


def test_sdk_stream_helper_rebuilds_every_choice(openai_client):
    body = {"model": SMOL, "messages": MESSAGES, "n": 2, "seed": 5, "max_tokens": 8, "logprobs": True}
    with openai_client.chat.completions.stream(**body) as stream:
        rebuilt = stream.until_done().current_completion_snapshot.choices
    for streamed, unstreamed in zip(rebuilt, openai_client.chat.completions.create(**body).choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", unstreamed.message.content)
        assert streamed.finish_reason == unstreamed.finish_reason


def test_stream_uses_openai_sse_framing(smol_client):
    response = smol_client.post(CHAT_ROUTE, json={"messages": MESSAGES, "stream": True, **GREEDY})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert b"\r" not in response.content
    *frames, done, rest = response.content.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    chunks = [json.loads(frame.removeprefix(b"data: ")) for frame in frames]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(chunks[0]["id"], "chat.completion.chunk")}
    assert not any("usage" in chunk for chunk in chunks)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"] == {"role": "assistant", "content": "The", "refusal": None}
    assert not any("role" in choice["delta"] for choice in choices[1:])
    assert [choice["finish_reason"] for choice in choices] == [None] * 5 + ["length"]


@pytest.mark.slow
def test_async_sdk_runs_concurrent_requests(openai_options):
    async def stream_chat(client):
        stream = await client.chat.completions.create(model=SMOL, messages=MESSAGES, stream=True, **GREEDY)
        return "".join([chunk.choices[0].delta.content async for chunk in stream])

    async def complete_text(client):
        return (await client.completions.create(model=SMOL, prompt=PROMPT, **GREEDY)).choices[0].text

    async def run_concurrently():
        async with openai.AsyncOpenAI(**openai_options) as client:
            return await asyncio.gather(stream_chat(client), complete_text(client))

    assert asyncio.run(run_concurrently()) == [
        generate_reference_text(encode_chat(MESSAGES)),
        generate_reference_text(encode_text(PROMPT)),
    ]
