"""Turns a log's records, of any format, into rows of block keys."""

import functools
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from kvflash.sizing.traces import records
from kvflash.sizing.traces.prompts import Prompts, request_of
from kvflash.sizing.user_files import kind_of

DEFAULT_BLOCK_TOKENS = 512
UNITS_PER_S = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_BAILIAN_BLOCK_TOKENS = 16
_LMCACHE_BLOCK_TOKENS = 256
_ID_TIME_FIELDS = ("timestamp", "created", "created_at")
_TEXT_TIME_FIELDS = (*_ID_TIME_FIELDS, "@timestamp", "start_time", "startTime", "time", "ts")
_SESSION_FIELDS = ("session_id", "conversation_id", "prompt_cache_key", "safety_identifier", "user")

Fields = dict[str, Any]


@dataclass(slots=True)
class Row:
    keys: list[bytes]
    tokens: int | None
    time: float | None = None
    """In the file's unit, until `set_times` makes it seconds."""
    timed: bool = True
    session: int | None = None
    delay_ms: float | None = None
    """Since the session's last turn."""
    output_tokens: int = 0
    new_turn_only: bool | None = False
    """Whether it lacks its session's history. None if the format does not say."""


@dataclass
class Clock:
    """What is known of the unit of a file's timestamps."""

    given_unit: str | None
    format_unit: str | None = None
    """The unit that the format prescribes."""
    usual_unit: str | None = None
    """A guess: the format has this unit, but some tools write it with another."""
    has_dates: bool = False


def key_of(block_id: int | str) -> bytes:
    """The key that stands for an id of a trace. 7 and "7" are the same id."""
    return hashlib.sha256(str(block_id).encode(errors="surrogatepass")).digest()


class RowReader:
    """Takes one file's records in order. Its `ValueError`s never quote their text."""

    def __init__(self, model: str | None, block_tokens: int | None, time_unit: str | None) -> None:
        self.block_tokens = block_tokens
        self.clock = Clock(time_unit)
        self.in_file_order = True
        self.notes: dict[str, None] = {}
        self._stated_block_tokens: int | None = None
        self._has_garbled_ids = False
        self._prompts = Prompts(model)
        # Most blocks recur, and can share one object.
        self._key_of = functools.cache(key_of)
        self._chained_keys: dict[bytes, bytes] = {}
        self._sessions: dict[object, int] = {}
        self._session_of_chat: dict[str, int] = {}
        self._first_model: str | None = None
        self._record_count = self._unnamed_count = 0

    def warnings(self) -> list[str]:
        warnings = [*self._prompts.warnings]
        if self._has_garbled_ids:
            warnings.append(
                "Some ids have bytes that are not text, and may count as equal; save it as UTF-8."
            )
        if self._stated_block_tokens not in (None, self.block_tokens):
            warnings.append(
                f"The trace has blocks of {self._stated_block_tokens} tokens, but --block-tokens "
                f"{self.block_tokens} is used."
            )
        return warnings

    def rows(self, fields: Fields) -> Iterable[Row]:
        self._record_count += 1
        if "hash_ids" in fields and not (fields["hash_ids"] is None and request_of(fields)):
            is_bailian = "chat_id" in fields and "parent_chat_id" in fields
            return [self._bailian(fields) if is_bailian else self._mooncake(fields)]
        if "chunk_hashes" in fields:
            return [self._lmcache_lookup(fields)]
        if request := request_of(fields):
            return self._text(fields, request)
        has_list = any(isinstance(value, list) for value in fields.values())
        if "session_id" in fields and "input_length" in fields and not has_list:
            return [self._without_ids(fields)]
        raise ValueError(
            "it has no hash_ids, chunk_hashes, messages, prompt, input or conversations"
        )

    def _mooncake(self, fields: Fields) -> Row:
        row = Row(self._keys(fields, "hash_ids"), _count(fields, "input_length"))
        self.clock.usual_unit = "ms"
        row.time = self._time(fields, _ID_TIME_FIELDS)
        stated = _optional_number(fields, "block_tokens") or _optional_number(fields, "block_size")
        self._state_block_tokens(stated)
        self._set_turn(row, fields, fields.get("session_id"))
        if "block_tokens" in fields:  # As `kvflash trace` writes it.
            self.clock.format_unit = "ms"
        elif row.session is not None and fields.get("message_mode") != "history":
            row.new_turn_only = None
        return row

    def _without_ids(self, fields: Fields) -> Row:
        self.notes["Rows without hash_ids share blocks only within their session."] = None
        row = self._mooncake(fields | {"hash_ids": []})
        count = -(-(row.tokens or 0) // (self.block_tokens or DEFAULT_BLOCK_TOKENS))
        self._unnamed_count += count
        records.check_size(0, self._unnamed_count)
        row.keys = [key_of(f"\0{self._record_count} {position}") for position in range(count)]
        return row

    def _bailian(self, fields: Fields) -> Row:
        self._state_block_tokens(_BAILIAN_BLOCK_TOKENS)
        self.clock.format_unit = "s"
        # Its ids stand for a block's own tokens, whatever came before them.
        keys = self._chain(b"", self._keys(fields, "hash_ids"))
        session = self._session_of_chat.get(str(fields["parent_chat_id"]))
        if session is None:
            session = self._session(("chat", self._record_count))
        self._session_of_chat[str(fields["chat_id"])] = session
        time = self._time(fields, _ID_TIME_FIELDS)
        return Row(keys, _count(fields, "input_length"), time, session=session)

    def _lmcache_lookup(self, fields: Fields) -> Row:
        if stated := _count(fields, "chunk_size"):
            self._state_block_tokens(stated)
        elif self.block_tokens is None:
            self.block_tokens = _LMCACHE_BLOCK_TOKENS
            self.notes[f"The log has no chunk_size, so {self.block_tokens} is assumed."] = None
        self.clock.format_unit, self.in_file_order = "s", False
        keys = self._chain(
            self._model_key(fields.get("model_name")), self._keys(fields, "chunk_hashes")
        )
        return Row(keys, _count(fields, "seq_len"), self._time(fields, _ID_TIME_FIELDS))

    def _text(self, record: Fields, request: Fields) -> Iterator[Row]:
        self.in_file_order = False
        self.block_tokens = size = self.block_tokens or DEFAULT_BLOCK_TOKENS
        fields = request | record
        if str(fields.get("url")).endswith(("/embeddings", "/moderations")):
            raise ValueError("it generates no text, so it has no KV to keep; leave such lines out")
        response = record.get("response")
        time = self._time(fields, _TEXT_TIME_FIELDS)
        if time is None and isinstance(response, dict):
            time = self._time(response, _ID_TIME_FIELDS)
        if "output_length" in fields or "text_input" in fields:  # As AIPerf has it.
            self.clock.usual_unit = "ms"
        session = next(filter(_is_name, map(fields.get, _SESSION_FIELDS)), None)
        if self._prompts.is_conversation(request):
            session = ("conversation", self._record_count)
            if time is None:
                self.notes[
                    "Each conversation's turns come one after the other, which overstates the "
                    "hits of a small cache."
                ] = None
        new_turn_only = session is not None and (
            fields.get("message_mode") == "delta" or fields.get("text_input") is not None
        )
        root = self._model_key(request.get("model")) + key_of(str(request.get("cache_salt")))
        for tokens in self._prompts.tokens(request, new_turn_only and session in self._sessions):
            blocks = (repr(tokens[at : at + size]).encode() for at in range(0, len(tokens), size))
            row = Row(self._chain(root, blocks), len(tokens), time, new_turn_only=new_turn_only)
            self._set_turn(row, fields, session)
            yield row

    def _set_turn(self, row: Row, fields: Fields, session: object) -> None:
        if _is_name(session) or isinstance(session, tuple):
            row.session = self._session(session)
            row.delay_ms = _optional_number(fields, "delay")
            row.output_tokens = int(_optional_number(fields, "output_length") or 0)

    def _session(self, name: object) -> int:
        return self._sessions.setdefault(name, len(self._sessions))

    def _model_key(self, name: object) -> bytes:
        name = name if isinstance(name, str) else ""
        if self._first_model is None:
            self._first_model = name
        elif name != self._first_model:
            self.notes["The log names several models. They share no block, but one size."] = None
        return key_of(name)

    def _state_block_tokens(self, stated: float | None) -> None:
        if not stated or stated < 1:
            return
        if self._stated_block_tokens not in (None, int(stated)):
            raise ValueError(
                f"its blocks have {stated:g} tokens, and earlier ones {self._stated_block_tokens}; "
                "split the log by block size"
            )
        self._stated_block_tokens = int(stated)
        self.block_tokens = self.block_tokens or int(stated)

    def _keys(self, fields: Fields, name: str) -> list[bytes]:
        ids, to_key = fields[name], self._key_of
        if not isinstance(ids, list):
            raise ValueError(f"{name} must be a list, not {kind_of(ids)}")
        self._has_garbled_ids |= any("\ufffd" in each for each in ids if type(each) is str)
        return [to_key(each if type(each) is int else _block_id(each, name)) for each in ids]

    def _chain(self, parent: bytes, blocks: Iterable[bytes]) -> list[bytes]:
        keys = []
        for block in blocks:
            parent = hashlib.sha256(parent + block).digest()
            keys.append(self._chained_keys.setdefault(parent, parent))
        return keys

    def _time(self, fields: Fields, names: Iterable[str]) -> float | None:
        for name in names:
            try:
                if (time := _number(fields.get(name))) is None:
                    continue
                if name.startswith("created"):
                    self.clock.format_unit = "s"
                return time
            except ValueError:
                pass
            try:
                date = datetime.fromisoformat(fields[name].strip().upper().removesuffix(" UTC"))
            except (AttributeError, ValueError):
                if name != "timestamp" and "hash_ids" in fields:
                    continue  # It is no part of that format.
                raise ValueError(
                    f"{name} must be a number of milliseconds or seconds, or an ISO date such as "
                    f"2025-01-31T12:00:00Z, not {kind_of(fields[name])}"
                ) from None
            self.clock.has_dates = True
            time_s = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
            return time_s * UNITS_PER_S[self.clock.given_unit or "s"]
        return None


def _is_name(value: object) -> bool:
    return type(value) in (str, int, float) and value == value and value != ""


def _block_id(value: object, name: str) -> int | str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    # A larger float has lost digits, so that different ids may have become equal.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    shown = json.dumps(value) if value == "" else kind_of(value)
    raise ValueError(f"an id in {name} must be a whole number or a string, not {shown}")


def _number(value: Any) -> float | None:
    if value is None or value == "":
        return None
    try:
        number = math.inf if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise ValueError("not a number")
    return None if math.isnan(number) else number  # NaN is how a data frame says "missing".


def _optional_number(fields: Fields, name: str) -> float | None:
    """A field's number, or None if it is none: other traces may use the name differently."""
    try:
        number = _number(fields.get(name))
    except ValueError:
        return None
    return None if number is None or number < 0 else number


def _count(fields: Fields, name: str) -> int | None:
    try:
        if (number := _number(fields.get(name))) is None:
            return None
        if number >= 0 and number.is_integer():
            return int(number)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a whole number of tokens, not {kind_of(fields[name])}")
