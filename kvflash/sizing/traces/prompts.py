"""The tokens that a server would make of a logged request. No error holds any of its text."""

import contextlib
import functools
import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvflash.core.units import format_size
from kvflash.sizing.traces import records
from kvflash.sizing.user_files import check_model_folder, kind_of, parse_json

Fields = dict[str, Any]

_VOCABULARY = re.compile(r"token|vocab|tekken|\.model$")
_CONVERSATIONS = ("conversations", "conversation")
_PROMPTS = ("messages", *_CONVERSATIONS, "prompt", "prompt_token_ids", "text_input", "input")
_ENVELOPES = ("body", "request", "request_body", "payload")
_ROLES = {
    "developer": "system",
    "human": "user",
    "observation": "tool",
    "function": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
}
_CONTENTS = ("content", "value", "text")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "reasoning_text")
_TOOL_PARTS = ("tool_use", "tool_result")
_CALL_LABELS = ("type", "name", "id", "call_id", "status")


def request_of(record: Fields, depth: int = 2) -> Fields | None:
    """The record, or the request inside it, as in a line of OpenAI's Batch API."""
    if any(isinstance(record.get(name), str | list) for name in _PROMPTS):
        return record
    for name in _ENVELOPES if depth else ():
        inner = _unquoted(record.get(name))
        if isinstance(inner, dict) and (request := request_of(inner, depth - 1)):
            return request
    return None


class Prompts:
    def __init__(self, model: str | None) -> None:
        self.warnings: dict[str, None] = {}
        self._model = model

    @staticmethod
    def is_conversation(request: Fields) -> bool:
        """Whether it is a whole conversation, as in ShareGPT, and so a request for each reply."""
        return _prompt_field(request) in _CONVERSATIONS

    def tokens(self, request: Fields, later_turn: bool) -> Iterator[list[int]]:
        """The tokens of each prompt in a request.

        A `later_turn` gets no chat template, since it is appended to its session's first turn.
        """
        name = _prompt_field(request)
        value = request[name]
        if name in ("prompt", "prompt_token_ids"):
            is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
            yield from map(self._completion, value if is_batch else [value])
            return
        if stored := _server_side_field(request, name):
            raise ValueError(f"its {stored} names text on the server, which the log lacks")
        if isinstance(value, str):
            is_text = name in ("input", "text_input")
            value = [{"role": "user", "content": value}] if is_text else _unquoted(value)
        if not isinstance(value, list):
            raise ValueError(f"{name} must be a list, not {kind_of(value)}")
        messages = [self._message(each, name) for each in value]
        if system := request.get("system") or request.get("instructions"):
            messages.insert(0, {"role": "system", "content": self._content(system)})
        if later_turn:
            yield self._encode("\n".join(each["content"] for each in messages))
        elif name in _CONVERSATIONS:
            yield from (self._chat(messages[:end], request) for end in _prompt_ends(messages))
        elif not messages:
            raise ValueError(f"{name} is empty")
        else:
            yield self._chat(messages, request)

    def _completion(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            return self._encode(prompt, special=True)
        if isinstance(prompt, list) and all(type(each) is int for each in prompt):
            return prompt
        raise ValueError("prompt must be a string or a list of token ids, or a list of those")

    def _message(self, item: object, name: str) -> Fields:
        if not isinstance(item, dict):
            raise ValueError(f"each of {name} must be an object with a role")
        match kind := item.get("type"):  # The items of OpenAI's Responses API.
            case "image_generation_call" | "item_reference":
                raise ValueError(f"it has an item of type {kind}, whose tokens the log lacks")
            case str() if kind.endswith("_call") and "role" not in item:
                call = {"id": item.get("call_id"), "type": "function", "function": _function(item)}
                item = {"role": "assistant", "tool_calls": [call]}
            case str() if kind.endswith("_call_output"):
                output = item.get("output")
                item = {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
            case "reasoning":
                item = {"role": "assistant", "content": item.get("content")}
        role = item.get("role", item.get("from"))
        if not isinstance(role, str):
            raise ValueError(f"each of {name} must be an object with a role")
        if item.keys().isdisjoint((*_CONTENTS, "tool_calls", "function_call", "refusal")):
            raise ValueError(f"one of {name} has no content, value or tool_calls")
        content = next(filter(None, map(item.get, (*_CONTENTS, "refusal"))), None)
        message = {field: each for field, each in item.items() if each is not None}
        message["role"] = _ROLES.get(role.lower(), role.lower())
        message["content"] = self._content(content)
        if function := message.pop("function_call", None):
            message["tool_calls"] = [{"type": "function", "function": function}]
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls)
        return message

    def _content(self, content: object) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        return "\n".join(map(self._part, content if isinstance(content, list) else [content]))

    def _part(self, part: object) -> str:
        if isinstance(part, str):
            return part
        if not isinstance(part, dict):
            raise ValueError("a message's content must be a string or a list of parts")
        kind = part.get("type", "text")
        if kind in _TEXT_PARTS and isinstance(text := part.get("text", part.get(kind)), str):
            return text
        # A mark for a provider's cache moves from turn to turn, and is no part of the prompt.
        text = json.dumps({name: each for name, each in part.items() if name != "cache_control"})
        if kind in _TOOL_PARTS or "type" not in part:
            return text
        self.warnings[
            "Images, audio and files count as a few tokens each, so their prompts are too short."
        ] = None
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _chat(self, messages: list[Fields], request: Fields) -> list[int]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            raise ValueError(f"{self._model} has no chat template; name the model that serves chat")
        tools = _tools(request)
        if tools and "tools" not in str(tokenizer.chat_template):
            self.warnings["The model's chat template leaves out the requests' tools."] = None
        variables = _template_variables(request)
        continues = request.get("continue_final_message") is True
        try:
            text = tokenizer.apply_chat_template(
                messages,
                tools=tools,
                documents=_documents(request),
                tokenize=False,
                continue_final_message=continues,
                add_generation_prompt=not continues
                and request.get("add_generation_prompt") is not False,
                **{
                    name: each
                    for name, each in variables.items()
                    # A log sets a template's variables, never the template.
                    if name not in inspect.signature(tokenizer.apply_chat_template).parameters
                },
            )
        except MemoryError:
            raise
        except Exception as error:  # A template raises what it likes, and may quote the prompt.
            raise ValueError(
                f"the chat template of {self._model} refuses it ({type(error).__name__}); check "
                "the order of its roles and its tools, and that this is the model that served it"
            ) from None
        return self._encode(text)

    def _encode(self, text: str, special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # Tokenizers refuse half a surrogate pair.
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return tokens

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self._model is None:
            raise ValueError(
                "it holds text, so name a model to tokenize it: --model, or --tokenizer in a plan"
            )
        return _load_tokenizer(self._model)


def _load_tokenizer(model: str) -> Any:
    source = os.path.expanduser(model)
    if os.path.isfile(source):
        source = os.path.dirname(source) or os.curdir
    lacking = ValueError(
        f"it holds text, and {model} has no tokenizer files; name the model's whole folder, or "
        "its name on the Hub, in a plan with --tokenizer"
    )
    if os.path.isdir(source):
        if not any(map(_VOCABULARY.search, os.listdir(source))):
            raise lacking  # transformers would only say that sentencepiece is missing.
        check_model_folder(Path(source))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        tokenizer = _tokenizer_class(source).from_pretrained(source, trust_remote_code=False)
    except ModuleNotFoundError as error:
        raise ValueError(f"it holds text, which needs the transformers extra ({error})") from None
    except Exception as error:
        raise ValueError(f"it holds text, and {model} gives no tokenizer: {error}") from None
    # For a folder with only a config, transformers makes a tokenizer that knows no words.
    if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
        raise lacking
    return tokenizer


def _tokenizer_class(source: str) -> Any:
    import transformers
    from transformers.utils.hub import cached_file

    # AutoTokenizer imports torch, which takes seconds and more memory than most traces.
    with contextlib.suppress(OSError):
        if cached_file(source, "tokenizer.json"):
            return transformers.PreTrainedTokenizerFast
    return transformers.AutoTokenizer


def _prompt_field(request: Fields) -> str:
    names = [name for name in _PROMPTS if isinstance(request.get(name), str | list)]
    # In OpenAI's Responses API, a string under "conversation" is an id.
    return (
        "input" if isinstance(request.get("conversation"), str) and "input" in names else names[0]
    )


def _server_side_field(request: Fields, field: str) -> str | None:
    """The field by which a request to OpenAI's Responses API names text that it does not hold."""
    names = ("previous_response_id", *(("conversation", "prompt") if field == "input" else ()))
    return next((n for n in names if request.get(n) and not isinstance(request[n], list)), None)


def _template_variables(request: Fields) -> Fields:
    reasoning, given = request.get("reasoning"), request.get("chat_template_kwargs")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
    effort = request.get("reasoning_effort") or effort
    return ({"reasoning_effort": effort} if effort else {}) | (
        given if isinstance(given, dict) else {}
    )


def _documents(request: Fields) -> list[Fields] | None:
    """Only objects, as vLLM takes them. Other logs list the ids of retrieved texts there."""
    given = request.get("documents")
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else None


def _prompt_ends(messages: list[Fields]) -> list[int]:
    """For each reply in a conversation, how many messages its prompt has."""
    roles = [message["role"] for message in messages]
    ends = [
        end
        for end, (role, following) in enumerate(zip(roles, [*roles[1:], None], strict=False), 1)
        if role not in ("assistant", "system") and following in ("assistant", None)
    ]
    # Each prompt repeats the history, so the work grows with the square of the turns.
    if len(ends) * len(json.dumps(messages)) // 2 > records.MAX_BYTES:
        limit = format_size(records.MAX_BYTES)
        raise ValueError(f"its turns with their history are over the limit of {limit} of text")
    return ends


def _tools(request: Fields) -> list[Fields] | None:
    tools = _unquoted(request.get("tools") or request.get("functions"))
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("tools must be a list of objects")
    return [
        tool if "function" in tool else {"type": "function", "function": tool.get("custom", tool)}
        for tool in tools
    ]


def _function(call: Fields) -> Fields:
    """A call of any kind of tool as that of a function, the only kind that templates know."""
    if call.keys() & {"function", "arguments"} and "output" not in call:
        function: Fields = call.get("function", call)
        return function
    given = call.get("custom", call)
    arguments = {name: each for name, each in given.items() if name not in _CALL_LABELS}
    return {"name": given.get("name") or call.get("type"), "arguments": arguments}


def _tool_calls(calls: Any) -> list[Fields]:
    """OpenAI's arguments are JSON in a string, and templates expect an object."""
    try:
        functions = list(map(_function, calls))
        return [
            call
            | {"function": function | {"arguments": _unquoted(function.get("arguments") or {})}}
            for call, function in zip(calls, functions, strict=True)
        ]
    except (AttributeError, TypeError):
        raise ValueError("tool_calls must be a list of objects, each with a function") from None


def _unquoted(value: object) -> Any:
    """Logs often hold JSON in a string."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value
