# What ./run, ./test and .ci/lint share. Source it with $root set to the project's folder. It writes only to stderr.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/headrace
build=${HEADRACE_BUILD_DIR:-$root/build/release}

# Brings the cached Python environment NAME (run or test) up to date with deps/NAME.lock, and sets $venv to it.
set_up_python() {
  local lock=$root/deps/$1.lock
  venv=$cache/python-$1
  mkdir -p "$cache"
  (
    flock 9
    cmp -s "$lock" "$venv/installed.lock" && exit
    echo "Installing deps/$1.lock into $venv"
    python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet uv==0.14.1
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --requirement "$lock"
    cp "$lock" "$venv/installed.lock"
  ) >&2 9>"$venv.lock"

  # The environment's CMake and Ninja serve where the system's are missing or too old.
  PATH=$PATH:$venv/bin
  if ! { echo "cmake version 4.4" && cmake --version | sed -n 1p; } | sort --version-sort --check=quiet; then
    PATH=$venv/bin:$PATH
  fi
}

configure() {
  mkdir -p "$build"
  flock "$build/configure.lock" cmake -S "$root" -B "$build" -G Ninja -DPython_EXECUTABLE="$venv/bin/python" \
    >"$build/configure.log"
}
