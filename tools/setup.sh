# Sourced by the other tools, from the repository's root. Leaves .venv up to date and
# first on PATH. Each step is skipped when there is nothing to do.

export HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export VLLM_NO_USAGE_STATS=1 LMCACHE_TRACK_USAGE=false RAY_USAGE_STATS_ENABLED=0
TORCH=torch==2.13.0

say() { echo "setup: $*" >&2; }
fail() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }
have_liburing() { echo '#include <liburing.h>' | "${CXX:-c++}" -E -x c++ - >/dev/null 2>&1; }

# Never asks for a password: fails where packages cannot be installed without one.
apt_get() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=60)
    have apt-get || return 1
    if ((EUID != 0)); then
        sudo -n true 2>/dev/null || return 1
        apt=(sudo -n "${apt[@]}")
    fi
    "${apt[@]}" "$@"
}

apt_install() {
    apt_get --version >/dev/null || return 1
    say "installing $*"
    apt_get install -y --no-install-recommends "$@" >/dev/null 2>&1 ||
        { apt_get update && apt_get install -y --no-install-recommends "$@"; } >/dev/null
}

system_packages() {
    have "${CXX:-c++}" || apt_install g++ || fail "kvflash needs a C++ compiler; install g++"
    have_liburing || apt_install liburing-dev ||
        say "no liburing, so I/O will run on threads; install liburing-dev for io_uring"
    have fio || apt_install fio || say "no fio; only the drive benchmark needs it"
    have fusermount3 || apt_install fuse3 || say "no fuse3; the tests of failing drives need it"
    have mkfs.btrfs || apt_install btrfs-progs || say "no btrfs-progs; a test of doctor needs it"
    have systemd-analyze || apt_install systemd || say "no systemd; the test of the unit needs it"
    { have qemu-aarch64 && have aarch64-linux-gnu-g++; } ||
        apt_install qemu-user g++-aarch64-linux-gnu libc6-dev-arm64-cross ||
        say "no qemu-user or no compiler for Arm; the test of the Arm kernels needs them"
}

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "kvflash needs Python 3.11 or newer; install it, or name it in PYTHON"
}

virtual_environment() {
    if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
        local python
        python=$(find_python)
        say "making .venv"
        "$python" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv python3-dev ||
            fail "$python cannot make a virtual environment; install python3-venv"
        "$python" -m venv --clear .venv
    fi
    export PATH="$PWD/.venv/bin:$PATH"
    [[ -e $(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
        apt_install python3-dev || fail "kvflash needs Python's headers; install python3-dev"
}

install_torch() {
    python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' ||
        tools/install-torch python "$TORCH"
}

# Only unpacked, into .venv: installing the package would start a service on every interface.
unpack_prometheus() (
    have prometheus && have promtool && exit
    bin=$PWD/.venv/bin folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    cd "$folder" && have apt-get || exit
    apt-get -qq download prometheus || { apt_get update && apt-get -qq download prometheus; } || exit
    apt-get -qq download promtool || true # A package of its own since Debian 13.
    for package in *.deb; do dpkg-deb -x "$package" .; done
    cp usr/bin/prometheus usr/bin/promtool "$bin"
)

# All that the editable install does not follow by itself.
build_inputs() {
    echo "$PWD"
    have_liburing && echo liburing
    find pyproject.toml native -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum
}

install_kvflash() {
    local stamp=.venv/kvflash-built-from inputs
    inputs=$(build_inputs)
    if [[ ! -f $stamp || $(<"$stamp") != "$inputs" ]]; then
        say "building kvflash and installing what it needs"
        python -m pip install -q -e ".[transformers,dev]"
        echo "$inputs" >"$stamp"
    fi
}

system_packages
virtual_environment
unpack_prometheus 2>/dev/null || say "no prometheus; the test of the alerts and the dashboard needs it"
install_torch
install_kvflash
