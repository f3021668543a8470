#!/usr/bin/env bash
# Runs the installer, the demo and the device's tests in an emulated aarch64 root file system.
set -euo pipefail

print_usage() {
    cat <<'END'
Usage: sudo -E tests/deploy/run_aarch64.sh WORK_DIRECTORY [STEP]...
Builds Debian 12 for aarch64 with Python 3.10 in WORK_DIRECTORY/root, or reuses it, and runs each
STEP there on a copy of this checkout. By default it runs: install demo tests demo-default.

  install        deploy/jetson/install.sh --cpu, then the tests' dependencies
  demo           plateful demo, with a small random DenseNet
  demo-default   plateful demo, with the default weights
  tests          Every test file of the device, the most important first
  tests/FILE.py  One test file or pytest node id

Each step writes WORK_DIRECTORY/results/STEP.log and appends a line to results/summary.tsv.
STEP_TIMEOUT (default 4h) limits each step. Proxy, CA, PIP_* and HF_* variables are passed on.
QEMU_CPU is cortex-a72 (the default), on which OpenVINO uses FP32, or cortex-a76, on which it uses
FP16, which Orin has. Emulated FP16 is over 3 times slower.
Requires Linux 6.7, debootstrap, qemu-user-static and micromamba.
END
}

script_directory=$(dirname "$(realpath "$0")")
cpu_model=${QEMU_CPU:-cortex-a72}

fail() {
    echo "run_aarch64.sh: $*" >&2
    exit 1
}

create_root() {
    [[ ! -f $root/.created ]] || return 0
    rm -rf --one-file-system "$root"
    debootstrap --foreign --arch arm64 --variant minbase --include ca-certificates bookworm "$root"
    # In a container, debootstrap creates a symlink to /proc instead of a mount point.
    if [[ -L $root/proc ]]; then rm "$root/proc" && mkdir "$root/proc"; fi
    # JetPack 6 has Python 3.10, which no release of Debian packages.
    micromamba create --yes --quiet --override-channels --channel conda-forge --no-pyc \
        --platform linux-aarch64 --always-copy --prefix "$root/opt/python3.10" \
        --relocate-prefix /opt/python3.10 python=3.10
    touch "$root/.created"
}

copy_checkout() {
    local checkout=$script_directory/../..
    rm -rf "$root/src"
    mkdir "$root/src"
    git -C "$checkout" ls-files -z --cached --others --exclude-standard |
        tar -C "$checkout" --null --files-from - --ignore-failed-read -c | tar -C "$root/src" -x
}

# Fills `environment`. A CA bundle is copied, since the host's path is not visible in the root.
collect_environment() {
    local name
    environment=(HOME=/root LANG=C.UTF-8 PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin)
    environment+=("QEMU_CPU=$cpu_model")
    for name in $(compgen -e); do
        case $name in
        SSL_CERT_FILE | REQUESTS_CA_BUNDLE | CURL_CA_BUNDLE | PIP_CERT)
            install -D -m 644 "${!name}" "$root/etc/host-ca/$name"
            environment+=("$name=/etc/host-ca/$name")
            ;;
        *_proxy | *_PROXY | PIP_* | HF_* | STEP_TIMEOUT) environment+=("$name=${!name}") ;;
        esac
    done
}

# Runs a command as root of new namespaces, so that its binfmt_misc entry, mounts and processes end
# with it. `unshare --map-users` would require entries in /etc/subuid.
run_in_namespaces() {
    coproc unshare --user sh -c 'echo; read -r _'
    local holder_pid=$COPROC_PID
    read -r -u "${COPROC[0]}"
    echo '0 0 65536' | tee "/proc/$holder_pid/uid_map" >"/proc/$holder_pid/gid_map"
    nsenter --user --target "$holder_pid" unshare --mount --pid --fork --kill-child "$@"
}

# qemu-user exposes the host's /proc/cpuinfo and sysfs, from which libraries select their kernels.
mount_cpu_description() {
    local index sysfs_directory=/sys/devices/system/cpu
    local features='fp asimd aes pmull sha1 sha2 crc32 cpuid' part_number=d08
    if [[ $cpu_model == cortex-a76 ]]; then
        features+=' atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp' part_number=d0b
    fi
    for ((index = 0; index < $(nproc --all); index++)); do
        printf '%s\t: %s\n' processor "$index" BogoMIPS 62.50 Features "$features" 'CPU implementer' 0x41 \
            'CPU architecture' 8 'CPU variant' 0x0 'CPU part' "0x$part_number" 'CPU revision' 1
        echo
        mkdir -p "$root/run/cpu$index/regs/identification"
        echo "0x00000000410f${part_number}1" >"$root/run/cpu$index/regs/identification/midr_el1"
        cp -r "$sysfs_directory/cpu$index"/{topology,cache} "$root/run/cpu$index"
        mount --bind "$root/run/cpu$index" "$root$sysfs_directory/cpu$index"
    done >"$root/run/cpuinfo"
    mount --bind "$root/run/cpuinfo" "$root/proc/cpuinfo"
}

enter_root() {
    mount --bind "$root" "$root"
    mount -t proc proc "$root/proc"
    mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
    grep '^:' /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
    mount --rbind /dev "$root/dev"
    mount --rbind /sys "$root/sys"
    mount -t tmpfs tmpfs "$root/run"
    mkdir -p "$root/results"
    mount --bind "$work_directory/results" "$root/results"
    cp /etc/resolv.conf /etc/hosts "$root/etc/"
    mount_cpu_description
    collect_environment
    # The second stage unmounts /proc and /sys, so it gets its own mount namespace.
    [[ ! -d $root/debootstrap ]] || env -i "${environment[@]}" container=lxc \
        unshare --mount chroot "$root" /debootstrap/debootstrap --second-stage
    exec env -i "${environment[@]}" chroot "$root" /src/tests/deploy/aarch64_steps.sh "$@"
}

if [[ ${1:--h} == -* ]]; then
    print_usage
    exit
fi
((EUID == 0)) || fail "must run as root"
[[ $cpu_model == cortex-a7[26] ]] || fail "QEMU_CPU must be cortex-a72 or cortex-a76, got '$cpu_model'"
work_directory=$(realpath -m -- "$1")
root=$work_directory/root
shift
[[ ! ${PLATEFUL_IN_NAMESPACES-} ]] || enter_root "$@"

mkdir -p "$work_directory/results"
exec 9>"$work_directory/lock"
flock --nonblock 9 || fail "$work_directory is in use"
create_root
copy_checkout
PLATEFUL_IN_NAMESPACES=1 run_in_namespaces "$root/src/tests/deploy/run_aarch64.sh" "$work_directory" "$@"
