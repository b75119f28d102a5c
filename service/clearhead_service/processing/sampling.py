"""Combine a request's sampling fields with the checkpoint's generation settings."""

from clearhead_model.params import SamplingParams

from ..errors import RequestError
from ..protocol.native import GenerationOptions
from .inputs import InputProcessor


def create_sampling_params(inputs: InputProcessor, options: GenerationOptions) -> SamplingParams:
    """A schema decides where the output ends and what it repeats, so it replaces the checkpoint's settings for both."""
    try:
        logit_bias = {int(token_id): bias for token_id, bias in options.logit_bias.items()}
    except ValueError:
        raise RequestError("the keys of logit_bias must be token ids", "logit_bias") from None
    inputs.check_token_ids(list(logit_bias), "logit_bias")
    if options.max_tokens is not None and (options.min_tokens or 0) > options.max_tokens:
        message = f"min_tokens is {options.min_tokens}, but {options.max_tokens_param} is only {options.max_tokens}"
        raise RequestError(message, "min_tokens")
    defaults, has_schema = inputs.generation_config, options.json_schema is not None
    stop_token_ids = frozenset() if options.ignore_eos and not has_schema else defaults.eos_token_ids
    if stop_strings := set(options.stop_strings):  # special tokens are not in the text that is searched for them
        special_tokens = inputs.tokenizer.special_tokens
        stop_token_ids |= {token_id for token_id, name in special_tokens.items() if name in stop_strings}
    default_min_tokens = 0 if has_schema else defaults.min_tokens
    has_own_penalty = "repetition_penalty" in options.model_fields_set
    return SamplingParams(
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty if has_own_penalty else defaults.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=logit_bias,
        seed=options.seed,
        stop_token_ids=stop_token_ids,
        min_tokens=default_min_tokens if options.min_tokens is None else options.min_tokens,
        eos_token_ids=defaults.eos_token_ids | stop_token_ids if options.min_tokens else defaults.eos_token_ids,
        forced_bos_token_id=defaults.forced_bos_token_id,
        forced_eos_token_id=None if has_schema or options.ignore_eos else defaults.forced_eos_token_id,
        no_repeat_ngram_size=0 if has_schema else defaults.no_repeat_ngram_size,
        bad_words_ids=defaults.bad_words_ids,
    )
