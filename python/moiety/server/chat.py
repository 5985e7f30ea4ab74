"""The endpoint /v1/chat/completions."""

import reprlib
import secrets

from moiety.outputs import CompletionOutput, Logprob
from moiety.server.answer import LEAST_LOGPROB, Answer
from moiety.server.body import check_schema
from moiety.server.errors import ApiError
from moiety.server.jobs import Update
from moiety.server.model import ServedModel
from moiety.server.protocol import ChatBody, Object, ToolSpec
from moiety.text import parsers
from moiety.text.grammar import StructuredOutputsParams


class _Reply:
    """One choice's text, parsed into reasoning, content and calls."""

    def __init__(self, parser: parsers.StreamingParser, body: ChatBody) -> None:
        self._parser = parser
        self._body = body
        self.calls = 0

    @property
    def awaits_results(self) -> bool:
        return self.calls > 0 and not self._parser.is_cut_in_call

    def read(self, chunk: CompletionOutput) -> Object:
        """The fields of the message that the chunk adds to."""
        events = self._parser.add(chunk.text)
        if chunk.finish_reason == "length" or chunk.stop_reason is not None:
            events += self._parser.cut(chunk.stop_reason if isinstance(chunk.stop_reason, str) else "")
        elif chunk.finish_reason:
            events += self._parser.finish()
        fields: Object = {}
        calls: dict[int, Object] = {}
        for event in events:
            if isinstance(event, parsers.Content):
                fields["content"] = fields.get("content", "") + event.text
            elif isinstance(event, parsers.Reasoning):
                if self._body.include_reasoning:
                    # Clients know the reasoning by either name.
                    fields["reasoning"] = fields["reasoning_content"] = (
                        fields.get("reasoning", "") + event.text
                    )
            else:
                self._add_to_calls(event, calls)
        if calls:
            fields["tool_calls"] = [
                {"index": i, **call} if self._body.stream else call for i, call in calls.items()
            ]
        return fields

    def _add_to_calls(
        self, event: parsers.CallStart | parsers.CallArguments, calls: dict[int, Object]
    ) -> None:
        self.calls += isinstance(event, parsers.CallStart)
        if self.calls > 1 and not self._body.parallel_tool_calls:
            return
        call = calls.setdefault(self.calls - 1, {"function": {"arguments": ""}})
        if isinstance(event, parsers.CallStart):
            call.update(id=f"call_{secrets.token_hex(12)}", type="function")
            call["function"]["name"] = event.name
        else:
            call["function"]["arguments"] += event.text


def _usable_tools(body: ChatBody) -> list[parsers.Tool]:
    tools = [parsers.Tool(tool.function.name, tool.function.parameters) for tool in body.tools]
    for tool in tools:
        check_schema(tool.parameters, "tools")
    if isinstance(choice := body.tool_choice, ToolSpec):
        named = [tool for tool in tools if tool.name == choice.function.name]
        if not named:
            raise ApiError(
                f"tool_choice names {reprlib.repr(choice.function.name)}, which is not in tools",
                "tool_choice",
            )
        return named[:1]
    if choice == "required" and not tools:
        raise ApiError('tool_choice is "required", but there are no tools', "tool_choice")
    return [] if choice == "none" else tools


class ChatAnswer(Answer):
    """A chat completion request, and the format of its response."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, fields: Object) -> None:
        body = self._body = model.read(ChatBody, fields)
        super().__init__(model, body)
        model.require_room(body.n)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        params = model.sampling(body, body.token_limit, body.top_logprobs if body.logprobs else None)
        tools = _usable_tools(body)
        must_call = body.tool_choice not in ("none", "auto")
        schema = None if must_call else body.response_format.required_schema()
        if schema is not None:
            check_schema(schema, "response_format")
        output_parser = self._output_parser(needs_tools=bool(tools), forces_them=must_call)

        prompt = model.render(body)
        begun = (body.messages[-1].plain()["content"] or "") if body.continue_final_message else ""
        ids = model.encode(prompt, bool(body.add_special_tokens))
        if must_call or schema is not None:
            parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, ToolSpec)
            grammar = output_parser.grammar(
                prompt, model.llm.vocabulary, answer=schema, tools=tools, parallel=parallel, begun=begun
            )
            params.structured_outputs = StructuredOutputsParams(grammar=grammar)
        markers = model.llm.need_tokenizer("a chat").special_ids(output_parser.markers_to_read(tools))
        self.samples = model.llm.prepare(
            {"prompt_token_ids": ids},
            params,
            markers,
            lambda: output_parser.answer_finder(prompt, tools, begun),
        )
        self.prompt_tokens = len(ids)
        self.is_slow_to_write = body.logprobs
        self.is_slow_to_read = body.logprobs or params.structured_outputs is not None
        self._replies = [_Reply(output_parser.parser(prompt, tools, begun), body) for _ in range(body.n)]

    def _output_parser(self, needs_tools: bool, forces_them: bool) -> parsers.OutputParser:
        if self.model.dialect.has_tools or not needs_tools:
            return self.model.dialect
        if forces_them:  # A grammar can make any model write a call.
            return parsers.choose_output_parser("", "", "hermes", self.model.options.reasoning_parser)
        raise ApiError(
            "this model has no known format for tools; force a call with tool_choice, "
            "or start the server with --tool-call-parser",
            "tools",
        )

    def describe(self, update: Update) -> Object:
        chunk, reply = update.chunk, self._replies[update.choice]
        message = reply.read(chunk)
        if update.report:
            nothing = None if "tool_calls" in message and not self.stream else ""
            message = {"role": "assistant", "content": nothing} | message
        if chunk.finish_reason == "stop" and reply.awaits_results:
            chunk.finish_reason = "tool_calls"
        logprobs = None
        if chunk.logprobs is not None:
            logprobs = {"content": list(map(self._logprobs, chunk.token_ids, chunk.logprobs))}
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}

    def _logprobs(self, sampled: int, entry: dict[int, Logprob]) -> Object:
        def describe(token: int) -> Object:
            return {
                "token": self.model.token_text(token),
                "logprob": max(entry[token].logprob, LEAST_LOGPROB),
                "bytes": list(self.model.token_bytes(token)),
            }

        top = sorted(entry, key=lambda token: entry[token].rank)[: self._body.top_logprobs]
        return describe(sampled) | {"top_logprobs": list(map(describe, top))}
