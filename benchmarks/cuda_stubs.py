"""Lets the C helper of vLLM's `fs` tier load without a GPU. It links to CUDA and never calls it."""

import subprocess
from pathlib import Path


def make_stubs(folder: Path) -> list[Path]:
    """Empty libraries with the names that it asks for."""
    stubs = [folder / name for name in ("libnvrtc.so.13", "libc10_cuda.so", "libtorch_cuda.so")]
    for stub in stubs:
        empty = ["cc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{stub.name}"]
        subprocess.run([*empty, "-o", stub], check=True)
    return stubs
