"""What a server's KV depends on. SGLang's page hashes cover the prompt, but nothing of this."""

import os
import platform
from importlib import metadata
from typing import Any

import sglang
import torch
import transformers
from sglang.srt import plugins, runtime_context
from sglang.srt.environ import EnvField, Envs

from kvflash.adapters.backend import Identity, weights
from kvflash.adapters.sglang import harmless
from kvflash.core.versions import require

# SGLang's own, and those of the kernel libraries that it calls.
_PREFIXES = ("SGLANG_", "SGL_", "FLASHINFER_", "AITER_", "ROCM_QUICK_REDUCE_")
_MORE_CHECKPOINTS = ("uno_lora_path", "kt_weight_path", "modelopt_checkpoint_restore_path")
# With one of these set, something that kvflash cannot read takes part in computing the KV.
_OPAQUE_ARGUMENTS = {
    "forward_hooks": "--forward-hooks runs code that may change the KV",
    "language_only": "the weights that encode media are on other servers",
    "elastic_ep_backend": "ranks with other weights may join under --elastic-ep-backend",
    "enable_pd_role_switch": "it may become a decode server, whose KV other servers compute",
}
# For benchmarks, their value "fake" picks experts at random, or transfers no KV.
_MAY_BE_FAKE = ("ep_dispatch_algorithm", "disaggregation_transfer_backend")


class ServerIdentity:
    """What this process loaded at its start. Make it on the scheduler's thread."""

    def __init__(self) -> None:
        arguments = runtime_context.get_context().resolved_server_args_dict()
        self.model: str = arguments["model_path"]
        self._identity = identity = Identity("")
        declared = [name for name, field in vars(Envs).items() if isinstance(field, EnvField)]
        # SGLang publishes a back end that is attached at run time only after it has made it.
        is_late = arguments["hicache_storage_backend"] != "dynamic"
        self.facts = {
            "arguments": identity.settings(arguments, harmless.ARGUMENTS),
            "variables": identity.variables((*_PREFIXES, *declared), harmless.VARIABLES),
            "files": self._files(arguments),
            "attention": runtime_context.attention_backends(),
            "platform": _platform(),
            "attached_late": is_late,
            "fake": [name for name in _MAY_BE_FAKE if arguments[name] == "fake"],
        }
        if is_late:
            identity.doubt("the weights may have been updated before kvflash was attached")
        if arguments["disaggregation_mode"] == "decode":
            identity.doubt("its KV comes from prefill servers, whose weights kvflash cannot see")
        if arguments["weight_cache_mode"] != "off":
            identity.doubt("the weights come from a weight cache daemon")
        if os.getenv("SGLANG_EXTERNAL_MODEL_PACKAGE"):
            identity.doubt("the model's code is in SGLANG_EXTERNAL_MODEL_PACKAGE")
        for name, reason in _OPAQUE_ARGUMENTS.items():
            if arguments[name]:
                identity.doubt(reason)

    @classmethod
    def of_this_process(cls) -> "ServerIdentity":
        """A back end that is made later gets the same, though the files may have changed since."""
        try:
            server: ServerIdentity = runtime_context.get_buffer("kvflash.server", cls)
        except (KeyError, AttributeError) as error:
            require("sglang", [f"a setting or function that kvflash reads ({error})"])
        return server

    def seal(self, namespace: str) -> str:
        """See `Identity.seal`."""
        return "" if namespace else self._identity.seal()

    def _files(self, arguments: dict[str, Any]) -> dict[str, object]:
        checkpoint, cache = self._identity.checkpoint, arguments["download_dir"]
        revision, load_format = arguments["revision"], arguments["load_format"]
        draft_format = arguments["speculative_draft_load_format"] or load_format
        files = {name: checkpoint(arguments[name]) for name in _MORE_CHECKPOINTS if arguments[name]}
        files["model"] = checkpoint(self.model, revision, cache, load_format)
        if "dummy" in (load_format, draft_format):
            files["seed"] = arguments["random_seed"]
        if draft := arguments["speculative_draft_model_path"]:
            draft_revision = arguments["speculative_draft_model_revision"]
            files["draft"] = checkpoint(draft, draft_revision, cache, draft_format)
        if (tokenizer := arguments["tokenizer_path"]) not in (None, self.model):
            try:  # The settings of the media processor are in this folder. It needs no weights.
                files["tokenizer"] = weights.identify(tokenizer, revision)
            except weights.UnknownWeightsError as error:
                files["tokenizer"] = error.digest
        # The id of such an adapter covers only its name and path, and a page's hash hides the id,
        # so every key covers them all. An adapter that is loaded later gets a random id.
        for lora in runtime_context.get_lora().lora_paths or ():
            files[f"lora {lora.lora_name}"] = checkpoint(lora.lora_path)
        return files


def _platform() -> dict[str, object]:
    groups = (plugins.GENERAL_PLUGINS_GROUP, plugins.PLATFORM_PLUGINS_GROUP)
    installed = (each for group in groups for each in metadata.entry_points(group=group))
    return {
        "releases": [sglang.__version__, torch.__version__, transformers.__version__],
        "plugins": sorted(f"{each.value} {each.dist and each.dist.version}" for each in installed),
        "machine": platform.machine(),
        "accelerator": runtime_context.get_platform().device_capability,
    }
