"""The endpoints /tokenize, /detokenize and /tokenizer_info."""

from moiety._core import InvalidArgumentError
from moiety.server.errors import ApiError
from moiety.server.model import ServedModel
from moiety.server.options import MAX_COUNTED_BYTES, MAX_COUNTED_TOKENS
from moiety.server.protocol import DetokenizeBody, Object, TokenizeBody
from moiety.text.tokenizer import max_prompt_bytes


def tokenize(model: ServedModel, fields: Object) -> Object:
    body = model.read(TokenizeBody, fields)
    text = model.render(body) if body.messages else body.content if body.prompt is None else body.prompt
    if text is None:
        raise ApiError("give prompt or messages", "prompt")
    wishes = (body.add_special_tokens, body.add_special, body.prompt is not None)
    tokens = _encode(model, text, next(wish for wish in wishes if wish is not None))
    return {
        "count": len(tokens),
        "max_model_len": model.llm.engine.max_model_len,
        "tokens": [_with_piece(model, token) for token in tokens] if body.with_pieces else tokens,
        "token_strs": list(map(model.token_text, tokens)) if body.return_token_strs else None,
    }


def _encode(model: ServedModel, text: str, add_special: bool) -> list[int]:
    tokenizer = model.llm.need_tokenizer("/tokenize")
    most = max(MAX_COUNTED_BYTES, max_prompt_bytes(model.llm.engine.max_model_len))
    if len(text.encode()) > most:
        raise ApiError(f"the text has more than {most} bytes, the most that /tokenize takes", "prompt")
    try:
        tokens = tokenizer.encode(text, MAX_COUNTED_TOKENS, add_special) if text else []
        if len(tokens) <= MAX_COUNTED_TOKENS:
            return tokens
    except InvalidArgumentError as error:
        if ApiError.of(error).code != "context_length_exceeded":
            raise
    raise ApiError(
        f"the text has more than {MAX_COUNTED_TOKENS} tokens, the most that /tokenize takes", "prompt"
    )


def _with_piece(model: ServedModel, token: int) -> Object:
    data = model.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


def detokenize(model: ServedModel, fields: Object) -> Object:
    tokens = model.read(DetokenizeBody, fields).tokens
    size = model.llm.engine.vocab_size
    if not all(0 <= token < size for token in tokens):
        raise ApiError(f"tokens must be from 0 to {size - 1}", "tokens")
    text = model.llm.need_tokenizer("/detokenize").decode(tokens)
    return {"prompt": text, "content": text}  # vLLM's name, and llama.cpp's.


def tokenizer_info(model: ServedModel) -> Object:
    tokenizer = model.llm.need_tokenizer("/tokenizer_info")
    own = tokenizer.hf_tokenizer
    return {
        "tokenizer_class": type(own).__name__,
        "chat_template": tokenizer.chat_template or None,
        "model_max_length": model.llm.engine.max_model_len,
        **{name: getattr(own, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
    }
