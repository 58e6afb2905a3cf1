"""The model behind `kvflash generate` and `warm`. Imports torch, so only a `run` imports it."""

import contextlib
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvflash

# Before torch: if that is missing, the adapter says how to install it.
from kvflash.adapters.transformers import CachedModel, Report
from kvflash.adapters.transformers.fingerprint import Snapshot
from kvflash.adapters.transformers.labels import model_labels
from kvflash.adapters.transformers.probe import check_resuming
from kvflash.adapters.transformers.support import Unsupported, check_model, probe_schema
from kvflash.cli.failures import CommandError
from kvflash.core.keys import common_prefix_length
from kvflash.core.labels import Labels
from kvflash.sizing.models.model_config import load_config
from kvflash.sizing.user_files import check_model_folder

# isort: split
import torch
import transformers

# Below this, decoding is greedy: the result is the same, and dividing the logits may overflow.
_MIN_TEMPERATURE = 1e-5
_FIRST_SAMPLE_CHARACTERS = 1 << 18
_SYSTEM_PROBE = "kvflash system prompt"


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    text: str
    ttft_s: float
    """From the tokenized prompt to the first token, read-back included."""
    device: str
    report: Report


class Checkpoint:
    """Loads in two steps, so that a bad prompt is refused before the weights are fetched."""

    def __init__(self, name: str) -> None:
        logs: Any = transformers.logging
        logs.set_verbosity_error()
        if not sys.stderr.isatty():
            logs.disable_progress_bar()
        self._name = name
        self.model: Any = None
        self._config = _load_config(name)
        if self._config.is_encoder_decoder:
            raise CommandError(f"{name} is an encoder-decoder; pass a causal language model")
        with _explaining(f"cannot load the tokenizer of {name}"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        text_config = self._config.get_text_config(decoder=True)
        self._context_tokens: int | None = getattr(text_config, "max_position_embeddings", None)

    def check_template(self, system: bool) -> None:
        if not self.tokenizer.chat_template:
            way_out = "it takes no system prompt" if system else "leave out --chat"
            raise CommandError(f"{self._name} has no chat template, so {way_out}")
        # A template with no system role either raises or leaves the text out.
        if system and _SYSTEM_PROBE not in self._render("Hello", _SYSTEM_PROBE):
            raise CommandError(f"the chat template of {self._name} takes no system prompt")

    def encode(self, prompt: str, chat: bool, system: str | None = None) -> list[int]:
        if chat := chat or system is not None:
            self.check_template(system is not None)
            prompt = self._render(prompt, system)
        self._refuse_far_too_long(prompt)
        token_ids: list[int] = self.tokenizer.encode(prompt, add_special_tokens=not chat)
        if not token_ids:
            raise CommandError(
                f"the tokenizer of {self._name} gave no tokens; are its files there?"
            )
        if self._context_tokens and len(token_ids) > self._context_tokens:
            raise CommandError(
                f"the prompt has {len(token_ids)} tokens but the context of {self._name} is "
                f"{self._context_tokens}; shorten it"
            )
        return token_ids

    def encode_system(self, system: str) -> list[int]:
        """The tokens that start every chat with this system prompt.

        Some templates write it only as a part of the first user's turn, so two chats are compared.
        """
        first, second = (self.encode(turn, True, system) for turn in ("A", "1"))
        return first[: common_prefix_length(first, second)]

    def load_weights(self, dtype: str, device: str | None) -> None:
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        devices = ["cpu", *(["cuda"] if gpus else []), *gpus]
        if device not in devices:
            raise CommandError(f"there is no device {device}; torch sees {', '.join(devices)}")
        with _explaining(f"cannot load the weights of {self._name}"):
            loader: Any = transformers.AutoModelForCausalLM
            model, found = loader.from_pretrained(
                self._name, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        if missing := found["missing_keys"]:
            raise CommandError(f"{self._name} lacks weights of a causal model: {min(missing)}")
        self.model = model.to(device)

    def check_labels(self, labels: Labels) -> None:
        model_labels(self.model, labels)

    def check_cacheable(self) -> None:
        try:
            check_model(self.model, Snapshot(self.model))
            check_resuming(self.model, probe_schema(self.model, 1))
        except Unsupported as unsupported:
            raise CommandError(f"the KV of {self._name} cannot be stored: {unsupported}") from None

    def cached(
        self, store: kvflash.BlockStore | None, codec: str | None, salt: str | None, labels: Labels
    ) -> CachedModel:
        return CachedModel(self.model, store, codec=codec, salt=salt or "", labels=labels)

    def answer(
        self,
        model: CachedModel,
        token_ids: list[int],
        max_new_tokens: int,
        temperature: float,
        stream: bool,
    ) -> Answer:
        # The last new token is never fed to the model, so it needs no place in the context.
        room = self._context_tokens - len(token_ids) + 1 if self._context_tokens else max_new_tokens
        if room < max_new_tokens:
            warnings.warn(f"the model's context ends the answer at token {room}", stacklevel=1)
        sampling: dict[str, Any] = {}
        if temperature >= _MIN_TEMPERATURE:
            sampling["temperature"] = temperature
        streamer = _Streamer(self.tokenizer, stream)

        started = time.perf_counter()
        prompt = torch.tensor([token_ids], device=model.device)
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(max_new_tokens, room),
            do_sample=bool(sampling),
            num_beams=1,
            use_cache=True,
            return_dict_in_generate=False,
            streamer=streamer,
            **sampling,
        )
        new_ids = output[0, len(token_ids) :].tolist()
        text = self.tokenizer.decode(new_ids, skip_special_tokens=True)
        ttft_s = streamer.token_times[0] - started
        return Answer(new_ids, text, ttft_s, str(model.device), model.report)

    def _render(self, prompt: str, system: str | None) -> str:
        turns = [] if system is None else [{"role": "system", "content": system}]
        turns.append({"role": "user", "content": prompt})
        with _explaining(f"the chat template of {self._name} failed"):
            text: str = self.tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        return text

    def _refuse_far_too_long(self, prompt: str) -> None:
        """Judges by the prompt's start, since tokenizing megabytes takes gigabytes."""
        end = _FIRST_SAMPLE_CHARACTERS
        while self._context_tokens and end < len(prompt):
            if len(self.tokenizer.encode(prompt[:end])) > 2 * self._context_tokens:
                raise CommandError(
                    f"the prompt has far more tokens than the context of {self._name}, which is "
                    f"{self._context_tokens}; shorten it"
                )
            end *= 2


class _Streamer(transformers.TextStreamer):
    """Notes when each new token came, and prints the text if asked to."""

    def __init__(self, tokenizer: Any, show: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        self.token_times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.token_times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._show:
            super().on_finalized_text(text, stream_end)


def _load_config(name: str) -> Any:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        raise CommandError(f"cannot find a model in {name}: it has no config.json")
    if not path.is_dir() and (path.exists() or name.startswith(("/", ".", "~"))):
        raise CommandError(f"cannot find the model {name}: it is not a folder")
    try:
        if path.is_dir():
            load_config(name)  # Unlike transformers, it limits the file's size and nesting.
            check_model_folder(path)
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if isinstance(error, OSError) and not path.is_dir():
            raise CommandError(
                f"cannot find the model {name}: it is not a folder, and the Hugging Face Hub did "
                "not give it; check the name, the network and, for a gated model, your login"
            ) from error
        raise CommandError(f"cannot load the config of {name}: {_first_line(error)}") from error


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each file format and each template has errors of its own.
        raise CommandError(f"{failure}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
