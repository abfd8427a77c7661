# shellcheck shell=bash
# Installs what ./dev needs. It probes for the tool, not the package, so a tool from any source
# counts and nothing touches the network when all are there.

missing=()

# probe PACKAGE COMMAND...: notes the package as missing unless the command succeeds.
probe() {
  "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

has_nvcc() {
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]]
}

has_library() {
  [[ $(c++ -print-file-name="lib$1.so") == /* ]]
}

install_missing() {
  local packages=("${missing[@]}") sudo=()
  missing=()
  ((${#packages[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "dev: please install your system's equivalents of these Debian packages: ${packages[*]}" >&2
    return 1
  fi
  echo "dev: installing ${packages[*]}" >&2
  ((EUID == 0)) || sudo=(sudo)
  local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive timeout 900 apt-get -qq)
  # One unreachable source fails the update, though the packages may come from another.
  "${apt[@]}" update >&2 || true
  "${apt[@]}" install -y --no-install-recommends "${packages[@]}" >&2 || {
    echo "dev: could not install ${packages[*]}" >&2
    return 1
  }
}

need_build_tools() {
  probe g++ command -v c++
  probe meson command -v meson
  probe ninja-build command -v ninja
  probe pkg-config command -v pkg-config
  probe python3 command -v python3
  probe libfmt-dev pkg-config --exists fmt
  install_missing
  want_program_libraries
}

want_program_libraries() {
  probe libcli11-dev pkg-config --exists CLI11
  probe nlohmann-json3-dev pkg-config --exists nlohmann_json
  install_missing || echo "dev: going on without the tools and the benchmarks" >&2
}

# Prints a Python that has matplotlib. Debian's package serves only Debian's own interpreter.
python_with_matplotlib() {
  if python3 -c 'import matplotlib' 2>/dev/null; then
    echo python3
  else
    probe python3-matplotlib /usr/bin/python3 -c 'import matplotlib'
    install_missing && echo /usr/bin/python3
  fi
}

want_mpi() {
  probe libopenmpi-dev pkg-config --exists ompi-c
  probe openmpi-bin command -v ompi_info
  install_missing || echo "dev: going on without Open MPI" >&2
}

# Open MPI's alternatives have the higher priority, so it stays what `mpirun` and `mpicc` mean.
want_mpich() {
  want_mpi
  probe libmpich-dev pkg-config --exists mpich
  probe mpich command -v mpiexec.hydra
  install_missing || echo "dev: going on without MPICH" >&2
}

# want_mpi_from_pypi PREFIX PACKAGE...
want_mpi_from_pypi() {
  [[ ! -f $1/include/mpi.h ]] || return 0
  echo "dev: installing ${*:2} into $1" >&2
  timeout 900 python3 -m pip install --quiet --no-deps --ignore-installed --prefix "$@" >&2 ||
    echo "dev: going on without $2" >&2
}

want_gloo() {
  probe libgloo-dev c++ -E -x c++ -include gloo/config.h /dev/null
  install_missing || echo "dev: going on without Gloo" >&2
}

need_test_tools() {
  probe catch2 pkg-config --exists catch2
  probe python3-pytest command -v pytest
  install_missing
  probe python3-pytest-timeout sh -c 'pytest --version --version 2>&1 | grep -q pytest.timeout'
  install_missing || echo "dev: going on without a time limit for each Python case" >&2
  probe iproute2 env PATH="$PATH:/usr/sbin" sh -c 'command -v ip'
  probe nftables env PATH="$PATH:/usr/sbin" sh -c 'command -v nft'
  install_missing || echo "dev: going on without the tools that build networks" >&2
  probe libibverbs-dev pkg-config --exists libibverbs
  install_missing || echo "dev: going on without rdma-core" >&2
  want_mpi
}

want_boost() {
  probe libboost-context-dev has_library boost_context
  probe libboost-stacktrace-dev has_library boost_stacktrace_backtrace
  install_missing || echo "dev: going on without Boost, which the GPU emulator needs" >&2
}

want_soft_roce() {
  [[ $(uname -m) == x86_64 ]] || return 0
  probe qemu-system-x86 command -v qemu-system-x86_64
  probe kmod test -x /sbin/depmod
  probe ibverbs-providers test -d /etc/libibverbs.d
  install_missing || echo "dev: going on without Soft-RoCE" >&2
}

# With the libraries of its sanitizers and its fuzzer.
has_clang() {
  command -v clang++-19 >/dev/null && compgen -G "$(clang++-19 -print-resource-dir)/lib/*/libclang_rt.tsan*" >/dev/null
}

need_clang() {
  probe clang-19 has_clang
  probe libclang-rt-19-dev has_clang
  install_missing
}

need_packaging_tools() {
  probe git command -v git
  probe cmake command -v cmake
  install_missing
}

# Catch2 3 is no mere header, and its library would have to be built for aarch64 too.
has_aarch64() {
  command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null &&
    command -v clang++-19 >/dev/null && pkg-config --exists 'catch2 < 3'
}

want_other_toolchains() {
  need_clang || echo "dev: going on without clang 19" >&2
  probe g++-12 command -v g++-12
  install_missing || echo "dev: going on without g++ 12" >&2
  probe g++-aarch64-linux-gnu command -v aarch64-linux-gnu-g++
  probe qemu-user command -v qemu-aarch64
  install_missing || echo "dev: going on without aarch64" >&2
}

# want_current_fmt DIRECTORY: Debian's is years old. Delete the directory to get a newer one.
want_current_fmt() {
  [[ ! -d $1/include/fmt ]] && command -v micromamba >/dev/null || return 0
  echo "dev: installing fmt into $1" >&2
  timeout 900 micromamba create --quiet --yes --no-deps --prefix "$1" --channel conda-forge fmt >&2 ||
    echo "dev: going on without the current fmt" >&2
}

# want_torch DIRECTORY: conda-forge's build for the CPU is a fifteenth of the size of PyPI's.
want_torch() (
  # In CI, the linters and the tests both ask for it.
  mkdir -p "$(dirname "$1")" && exec 9>"$1.lock" && flock 9
  [[ ! -v DEV_TORCH_PYTHON && ! -x $1/bin/pytest ]] && command -v micromamba >/dev/null || return 0
  echo "dev: installing PyTorch into $1" >&2
  timeout 900 micromamba create --quiet --yes --prefix "$1" --channel conda-forge \
    'pytorch >=2.11 cpu_generic*' meson-python pip pytest pytest-timeout >&2 ||
    echo "dev: going on without PyTorch" >&2
)

# want_packaged_nccl ROOT: without the network, the copy from an earlier run is used.
want_packaged_nccl() {
  (cd "$1" && python3 -m scripts.packaged_nccl) || echo "dev: going on without the newest NCCL" >&2
}

need_lint_packages() {
  probe git command -v git
  probe clang-format-19 command -v clang-format-19
  probe clang-tidy-22 command -v clang-tidy-22
  probe shellcheck command -v shellcheck
  probe python3-venv python3 -c 'import ensurepip'
  install_missing
}

# need_lint_tools DIRECTORY: Debian 12 has no ruff, so the Python linters go into a virtual
# environment there.
need_lint_tools() {
  need_lint_packages
  [[ -x $1/bin/ruff && -x $1/bin/mypy && -x $1/bin/pytest ]] && return
  # mypy reads pytest's types.
  local packages=(ruff==0.12.12 mypy==1.17.1 pytest==8.4.1)
  echo "dev: installing ${packages[*]} into $1" >&2
  python3 -m venv "$1"
  timeout 900 "$1/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}"
}
