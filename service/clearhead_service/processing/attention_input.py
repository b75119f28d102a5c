"""Tokenize an `/attention` request for the served architecture."""

from dataclasses import replace

from clearhead_model.config import ArchitectureType

from ..errors import ContextLengthError, RequestError
from ..protocol.native import AttentionRequest
from ..text.offsets import TokenizedText, tokenize_pair
from .inputs import InputProcessor, get_prompt_source
from .sequence import InputSequence
from .truncation import truncate_input

ENCODER_FIELDS, GENERATIVE_FIELDS = ("text_pair", "truncate"), ("messages", "output", "predicting")
SUPPORTED_INPUTS: dict[ArchitectureType, str] = {
    "decoder": "a decoder, which takes prompt or messages, and output",
    "encoder": "an encoder, which generates nothing and takes prompt, text_pair and truncate",
    "encoder-decoder": "an encoder-decoder, which takes the source as prompt, and the target as output",
}


def check_input_fields(inputs: InputProcessor, body: AttentionRequest) -> None:
    config = inputs.config
    for name in GENERATIVE_FIELDS if config.architecture == "encoder" else ENCODER_FIELDS:
        if getattr(body, name) != AttentionRequest.model_fields[name].default:
            raise RequestError(f"{name} is not supported: the model is {SUPPORTED_INPUTS[config.architecture]}", name)
    can_fill_masks = config.has_lm_head and inputs.tokenizer.mask_token_id is not None
    if config.architecture == "encoder" and body.logprobs is not None and not can_fill_masks:
        raise RequestError(
            "logprobs needs a masked language model, and this checkpoint has no such head or no mask token: "
            "omit logprobs to get its attention maps",
            "logprobs",
        )


def tokenize_segments(inputs: InputProcessor, prompt: str | list[int] | None, text_pair: str) -> TokenizedText:
    if not isinstance(prompt, str):
        raise RequestError("text_pair needs prompt as a string, since token ids are used unchanged", "text_pair")
    inputs.check_text_size(prompt, "prompt")
    inputs.check_text_size(prompt + text_pair, "text_pair")
    tokenized = tokenize_pair(inputs.tokenizer, prompt, text_pair)
    inputs.check_token_ids(tokenized.ids, "text_pair")
    return tokenized


def tokenize_attention_input(inputs: InputProcessor, body: AttentionRequest) -> InputSequence:
    check_input_fields(inputs, body)
    source = get_prompt_source(body)
    if body.text_pair is None:
        param, prompt = body.prompt_param, inputs.tokenize_prompt(source, body.prompt_param)
    else:
        param, prompt = "text_pair", tokenize_segments(inputs, body.prompt, body.text_pair)
    is_truncated = body.truncate and len(prompt.ids) > inputs.limits.context
    if is_truncated:
        prompt = truncate_input(inputs.tokenizer, prompt, inputs.limits.context)
    if inputs.config.architecture == "encoder" and len(prompt.ids) > inputs.limits.context:
        subject = f"{param} has" if body.text_pair is None else "prompt and text_pair have"
        cause = f"{subject} {len(prompt.ids)} tokens; shorten the input, or set truncate to true"
        raise ContextLengthError(inputs.limits.context, cause, param)
    output = None if body.output is None else inputs.tokenize_output(body.output, "output")
    inputs.check_context_length(len(prompt.ids), param, len(output.ids) if output else 0, "output")
    sequence = replace(inputs.create_sequence(prompt), is_truncated=is_truncated)
    return sequence.append_output(output) if output else sequence
