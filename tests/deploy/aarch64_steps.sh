#!/usr/bin/env bash
# The part of run_aarch64.sh that runs inside the aarch64 root file system.
set -euo pipefail
cd /src
python=/opt/plateful/current/bin/python
# Under emulation, byte-compiling only the imported modules saves minutes.
export PIP_COMPILE=false

configure_root() {
    [[ ! -f /.configured ]] || return 0
    ln -sf /opt/python3.10/bin/python3.10 /usr/bin/python3
    # That interpreter includes venv. An empty package keeps apt from installing Python 3.11.
    mkdir -p /run/package/DEBIAN
    printf '%s\n' 'Package: python3-venv' 'Version: 3.10' 'Architecture: all' \
        'Maintainer: Plateful' 'Description: provided by /opt/python3.10' >/run/package/DEBIAN/control
    dpkg-deb --build /run/package /run/python3-venv.deb
    dpkg --install /run/python3-venv.deb
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends systemd
    touch /.configured
}

# Prints the test files that need neither the trainer nor a browser. Those that depend most on the
# architecture come first.
list_test_files() {
    local name
    {
        for name in imaging learning formats domain rpc bundles server device; do
            compgen -G "tests/$name/test_*.py" || true
        done
        find tests -name 'test_*.py' -not -path 'tests/trainer/*' -not -path 'tests/console/*' | sort
    } | awk '!seen[$0]++'
}

# run_step NAME COMMAND...: logs the command's output, and appends its outcome to the summary.
run_step() {
    local name=$1 start_seconds=$SECONDS exit_status=0 outcome
    local log_file=/results/${name//\//_}.log
    shift
    timeout --kill-after 60 "${STEP_TIMEOUT:-4h}" "$@" &>"$log_file" || exit_status=$?
    case $exit_status in
    0) outcome=passed ;;
    124) outcome=timeout ;;
    *) outcome=failed ;;
    esac
    printf '%s\t%s\t%s\t%ss\t%s\n' "$(date -u +%FT%TZ)" "$name" "$outcome" \
        "$((SECONDS - start_seconds))" "$(tail -n 1 "$log_file")" | tee -a /results/summary.tsv
    ((exit_status == 0)) || failure_count=$((failure_count + 1))
}

run_test_file() { PYTHONPATH=/src/edge run_step "$1" "$python" -m pytest -v -p no:cacheprovider "$1"; }

configure_root
(($#)) || set -- install demo tests demo-default
failure_count=0
for step; do
    case $step in
    install)
        run_step install deploy/jetson/install.sh --cpu
        run_step test-dependencies "$python" -m pip install '/src[test]' 'numpy<2'
        ((failure_count == 0)) || exit 1
        ;;
    demo)
        mkdir -p /run/weights
        PYTHONPATH=tests "$python" -c 'import safetensors.numpy
from support.random_densenet import create_random_weights
safetensors.numpy.save_file(create_random_weights(), "/run/weights/model.safetensors")'
        run_step demo plateful demo --weights /run/weights
        ;;
    demo-default) run_step demo-default plateful demo ;;
    tests) for test_file in $(list_test_files); do run_test_file "$test_file"; done ;;
    tests/*) run_test_file "$step" ;;
    *) echo "run_aarch64.sh: unknown step '$step'; see --help" >&2 && exit 1 ;;
    esac
done
((failure_count == 0))
