"""The demo's first process: answers a prompt, then keeps its shared store open until stdin ends.

Its arguments are the model, the store, the prompt's file and the longest answer. It prints one line
of JSON, with fields of `kvflash generate --json`.
"""

import json
import sys
from pathlib import Path

import kvflash
from kvflash.cli.models.checkpoint import Checkpoint
from kvflash.cli.models.generate import _fields

name, path, prompt_file, new_tokens = sys.argv[1:]
checkpoint = Checkpoint(name)
token_ids = checkpoint.encode(Path(prompt_file).read_text(), chat=True)
checkpoint.load_weights("auto", None)
with kvflash.open_sync(path, "1GiB", shared=True) as store:
    model = checkpoint.cached(store, codec=None, salt=None, labels={})
    answer = checkpoint.answer(model, token_ids, int(new_tokens), temperature=0, stream=False)
    print(json.dumps(_fields(len(token_ids), answer)), flush=True)
    sys.stdin.read()
