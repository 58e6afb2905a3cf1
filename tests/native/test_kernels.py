"""The SIMD kernels by themselves: under sanitizers, and built for Arm under an emulator."""

import shutil
import subprocess
from pathlib import Path

import pytest

from kvflash import _native

NATIVE = Path(__file__).parents[2] / "native"
SOURCES = [
    Path(__file__).with_name("check_kernels.cpp"),
    NATIVE / "codec/codec.cpp",
    NATIVE / "codec/crc32c.cpp",
]


@pytest.fixture
def check_kernels(tmp_path, request):
    def run(compiler, flags, runner):
        if missing := [each for each in (compiler, runner[0]) if not shutil.which(each)]:
            pytest.skip(f"needs {missing[0]}")
        program, rounds = tmp_path / "check", 10_000 if request.config.getoption("long") else 600
        build = [compiler, "-std=c++17", *flags, f"-I{NATIVE}", *SOURCES, "-o", program]
        subprocess.run(build, check=True)
        return subprocess.check_output([*runner, program, str(rounds)], text=True).split()

    return run


def test_kernels_agree_and_stay_in_bounds_on_damaged_frames(check_kernels):
    flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # Older sanitizers fail at random under the address randomization of newer kernels.
    ran = check_kernels("g++", flags, ["setarch", "-R", "env", "ASAN_OPTIONS=detect_leaks=0"])
    assert {f"codec/{name}" for name in _native.codec_kernels()} <= set(ran)


def test_arm_kernels_agree_with_the_plain_ones(check_kernels):
    ran = check_kernels("aarch64-linux-gnu-g++", ["-O3", "-static"], ["qemu-aarch64"])
    assert {"checksum/armv8", "codec/neon"} <= set(ran)
