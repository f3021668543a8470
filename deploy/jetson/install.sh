#!/usr/bin/env bash
# Installs or upgrades Plateful as a systemd service. docs/jetson.md describes the result.
set -euo pipefail
umask 022

print_usage() {
    cat <<'END'
Usage: sudo deploy/jetson/install.sh [OPTION]...
Installs this checkout on JetPack 6 or 7. It is idempotent, and preserves samples and settings.

  --trust KEY.pub   Accept updates signed with this key. May be repeated.
  --bundle FILE     Initialize a new device with this bundle instead of the default weights.
  --model NAME      The default model that a new device starts on: accurate (the default) or fast.
  --weights DIR     Copy this directory of `plateful weights download`, so no weights are downloaded.
  --camera FILE     Run `plateful watch` with this NAME.toml as a service. May be repeated.
  --kiosk USER      Allow this user to classify. May be repeated.
  --admin USER      Allow this user to teach and update too. May be repeated.
  --cpu             Omit TensorRT and pycuda, on any Debian or Ubuntu with Python 3.10 or later.
  --image           For a container image: require no board or driver, and install no service.
END
}

script_directory=$(dirname "$(realpath "$0")")
checkout_directory=$(realpath "$script_directory/../..")
source_paths=(pyproject.toml README.md LICENSE edge trainer)
prefix=/opt/plateful config_directory=/etc/plateful system_python=/usr/bin/python3
config_file=$config_directory/plateful.toml socket_path=/run/plateful/plateful.sock
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/cuda/bin:$PATH PYTHONNOUSERSITE=1
unset PYTHONPATH
key_files=() camera_files=() kiosk_users=() admin_users=() bundle_file='' use_gpu=yes is_image='' previous_venv=''
model='' weights_directory=''

log() { printf '==> %s\n' "$*"; }
fail() {
    printf 'install.sh: %s\n' "$*" >&2
    exit 1
}

parse_options() {
    while (($#)); do
        case $1 in
        --trust | --bundle)
            [[ -f ${2-} ]] || fail "$1 requires an existing file, got '${2-}'"
            if [[ $1 == --trust ]]; then
                key_files+=("$(realpath -- "$2")")
            else
                bundle_file=$(realpath -- "$2")
            fi
            shift
            ;;
        --camera)
            [[ -f ${2-} && ${2##*/} =~ ^[A-Za-z0-9_-]{1,64}\.toml$ ]] ||
                fail "$1 requires an existing NAME.toml, with only letters, digits, - and _ in NAME, got '${2-}'"
            camera_files+=("$(realpath -s -- "$2")")
            shift
            ;;
        --model)
            [[ ${2-} == accurate || ${2-} == fast ]] || fail "$1 requires accurate or fast, got '${2-}'"
            model=$2
            shift
            ;;
        --weights)
            [[ -f ${2-}/model.safetensors ]] || fail "$1 requires a directory with model.safetensors, got '${2-}'"
            weights_directory=$(realpath -- "$2")
            shift
            ;;
        --kiosk | --admin)
            id -- "${2-}" &>/dev/null || fail "$1 requires an existing user, got '${2-}'"
            if [[ $1 == --kiosk ]]; then kiosk_users+=("$2"); else admin_users+=("$2"); fi
            shift
            ;;
        --cpu) use_gpu='' ;;
        --image) is_image=yes ;;
        -h | --help) print_usage && exit ;;
        *) fail "unknown option '$1'; see --help" ;;
        esac
        shift
    done
}

check_platform() {
    ((EUID == 0)) || fail "must run as root; use sudo"
    command -v apt-get >/dev/null || fail "apt-get not found; JetPack, Ubuntu or Debian is required"
    [[ $use_gpu && ! $is_image ]] || return 0
    local release_file=/etc/nv_tegra_release
    [[ -f $release_file ]] || fail "not a Jetson ($release_file is missing); add --cpu to serve on the CPU"
    # JetPack 6 is Jetson Linux R36, and JetPack 7 is R38 or later.
    [[ $(<"$release_file") =~ R([0-9]+) ]] || fail "cannot parse the release number in $release_file"
    ((BASH_REMATCH[1] >= 36)) || fail "Jetson Linux ${BASH_REMATCH[0]} is older than R36; flash JetPack 6 or 7"
}

install_packages() {
    local package missing_packages=()
    for package in ca-certificates python3-venv ${use_gpu:+build-essential python3-dev}; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>&1) == installed ]] ||
            missing_packages+=("$package")
    done
    if [[ $use_gpu ]]; then
        command -v nvcc >/dev/null || missing_packages+=(nvidia-jetpack)
        "$system_python" -c 'import importlib.util as u; assert u.find_spec("tensorrt")' 2>/dev/null ||
            missing_packages+=(python3-libnvinfer)
    fi
    if ((${#missing_packages[@]})); then
        log "Installing ${missing_packages[*]}"
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq "${missing_packages[@]}"
    fi
    "$system_python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "$system_python is older than 3.10"
}

# check_gpu_modules PYTHON MODULE...
check_gpu_modules() {
    [[ $use_gpu ]] || return 0
    "$1" "$script_directory/check_gpu_modules.py" ${is_image:+--allow-missing-driver} "${@:2}" ||
        fail "the GPU is unusable, so the service is unchanged. Fix the error above, or add --cpu"
}

# Extracts pycuda's source into the directory $1, configured without cuRAND: the daemon does not
# use it, and its headers are a separate package. pip has no option for this setting.
download_pycuda() {
    mkdir "$1"
    "$venv/bin/python" -m pip download --quiet --no-cache-dir --no-deps --no-binary pycuda \
        --dest "$temporary_directory" pycuda
    tar -C "$1" --strip-components 1 --no-same-owner -xf "$temporary_directory"/pycuda-*.tar.gz
    printf '\nCUDA_ENABLE_CURAND = False\n' >>"$1/siteconf.py"
}

# Sets `venv`. Each build has its own directory, so a failed upgrade leaves the active one intact.
build_environment() {
    local source_directory=$temporary_directory/source digest
    mkdir "$source_directory"
    tar -C "$checkout_directory" --exclude __pycache__ --exclude '*.egg-info' -c "${source_paths[@]}" |
        tar -C "$source_directory" --no-same-owner -x
    digest=$({
        "$system_python" -c 'import sys; print(sys.version_info[:2])'
        [[ ! $use_gpu ]] || nvcc --version
        cd "$source_directory" && find . -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum
    } | sha256sum)
    venv=$prefix/build-${digest:0:12}
    [[ ! -f $venv/complete ]] || return 0
    log "Installing into $venv${use_gpu:+; pycuda takes several minutes to compile}"
    # TensorRT comes from the system's site-packages.
    "$system_python" -m venv --clear ${use_gpu:+--system-site-packages} "$venv"
    local pip_install=("$venv/bin/python" -m pip install --quiet --no-cache-dir --no-warn-conflicts)
    "${pip_install[@]}" --upgrade pip
    # JetPack 6's TensorRT bindings predate NumPy 2.
    local requirements=("${source_directory}[camera,console${use_gpu:+,jetson}]" "numpy<2; python_version < '3.11'")
    if [[ $use_gpu ]]; then
        download_pycuda "$temporary_directory/pycuda"
        requirements+=("$temporary_directory/pycuda")
        [[ ! $(nvcc --version) =~ release\ ([0-9]+) ]] || requirements+=("cuda-bindings==${BASH_REMATCH[1]}.*")
    fi
    # The system's SciPy or Pillow may be compiled against another NumPy.
    "${pip_install[@]}" --ignore-installed "${requirements[@]}"
}

# A build that fails a check is never marked complete, unless only an argument is at fault.
check_environment() {
    local check=("$venv/bin/python" "$script_directory/check_environment.py")
    if [[ ! -f $venv/complete ]]; then
        "${check[@]}" '' || fail "cannot import the daemon from $venv; the service is unchanged"
    fi
    check_gpu_modules "$venv/bin/python" tensorrt pycuda.driver
    sync -f "$venv"
    touch "$venv/complete"
    [[ $bundle_file || ${#key_files[@]} != 0 ]] || return 0
    "${check[@]}" "$bundle_file" "${key_files[@]}" || fail "invalid --trust or --bundle; the service is unchanged"
}

add_users() {
    local group user
    for group in plateful plateful-kiosk plateful-watch; do groupadd --force --system "$group"; done
    id plateful &>/dev/null ||
        useradd --system --gid plateful --home-dir /var/cache/plateful --shell /usr/sbin/nologin plateful
    id plateful-watch &>/dev/null ||
        useradd --system --gid plateful-watch --home-dir /nonexistent --shell /usr/sbin/nologin plateful-watch
    for group in plateful-kiosk video render; do
        if getent group "$group" >/dev/null; then
            usermod --append --groups "$group" plateful
            usermod --append --groups "$group" plateful-watch
        fi
    done
    for user in "${kiosk_users[@]}"; do usermod --append --groups plateful-kiosk -- "$user"; done
    for user in "${admin_users[@]}"; do usermod --append --groups plateful -- "$user"; done
}

# The request is a file, so that it outlives an interrupted run.
request_restart() { touch "$prefix/restart-required"; }

# install_file MODE SOURCE DESTINATION [HOOK]: replaces DESTINATION atomically, if it differs, after
# calling HOOK.
install_file() {
    cmp -s "$2" "$3" && return
    "${4:-true}"
    install -D -m "$1" "$2" "$3.new"
    sync "$3.new"
    mv "$3.new" "$3"
}

# The units precede the migration, so that a reboot at any point finds the data.
install_service() {
    install_file 755 "$script_directory/mender/plateful" /usr/share/mender/modules/v3/plateful
    install_file 644 "$script_directory/plateful.tmpfiles" /etc/tmpfiles.d/plateful.conf
    install_file 755 "$script_directory/mount-data" "$prefix/mount-data"
    install_file 644 "$script_directory/plateful-data.service" /etc/systemd/system/plateful-data.service
    install_file 644 "$script_directory/plateful.service" /etc/systemd/system/plateful.service request_restart
    install_file 644 "$script_directory/plateful-watch@.service" /etc/systemd/system/plateful-watch@.service
    ! is_systemd_running || systemctl daemon-reload
    local exit_status=0
    "$prefix/mount-data" || exit_status=$?
    case $exit_status in
    0) ;;
    75) request_restart ;; # A running daemon's data is migrated during its restart.
    *) fail "cannot use the data partition" ;;
    esac
}

get_key_path() { echo "$config_directory/trusted/$(basename "$1" .pub).pub"; }

# set_setting KEY VALUE
set_setting() {
    local line="$1 = \"$2\"" updated_file=$temporary_directory/settings
    ! grep -qxF "$line" "$config_file" || return 0
    grep -vE "^\s*$1\s*=" "$config_file" >"$updated_file" || true
    echo "$line" >>"$updated_file"
    install_file 644 "$updated_file" "$config_file" request_restart
}

install_weights() {
    local file
    for file in "$weights_directory"/*; do
        [[ ! -f $file ]] || install_file 644 "$file" "$config_directory/weights/${file##*/}" request_restart
    done
    set_setting weights weights
}

has_bundle() { compgen -G '/var/lib/plateful/bundles/*.plateful' >/dev/null; }

install_configuration() {
    local key_file key_path
    install -d "$config_directory/trusted"
    install -d -o plateful -g plateful -m 700 /var/lib/plateful /var/cache/plateful
    install -d -o plateful -g plateful /run/plateful
    for key_file in "${key_files[@]}"; do
        key_path=$(get_key_path "$key_file")
        [[ ! -e $key_path ]] || cmp -s "$key_file" "$key_path" ||
            fail "$key_path already exists and differs from $key_file; rename or delete one"
        install_file 644 "$key_file" "$key_path"
    done
    [[ -e $config_file ]] || install_file 644 "$script_directory/plateful.toml" "$config_file" request_restart
    [[ ! $weights_directory ]] || install_weights
    if [[ $model ]] && has_bundle; then
        log "Ignoring --model: the device already has a bundle. See: plateful bundle --help"
    elif [[ $model ]]; then
        set_setting model "$model"
    fi
    if [[ $bundle_file ]] && has_bundle; then
        log "Ignoring --bundle: the device already has one. See: plateful update install --help"
    elif [[ $bundle_file ]]; then
        install_file 644 "$bundle_file" "$config_directory/first.plateful" request_restart
        grep -qE '^\s*bundle\s*=' "$config_file" || printf '\nbundle = "first.plateful"\n' >>"$config_file"
    fi
}

# A camera's settings contain passwords, so only root and the watcher can read them.
install_cameras() {
    local file directory=$config_directory/cameras
    for file in "${camera_files[@]}"; do install_file 640 "$file" "$directory/${file##*/}"; done
    for file in "$directory"/*.toml; do
        [[ -f $file ]] || continue
        chown root:plateful-watch "$file"
        chmod 640 "$file"
    done
}

start_cameras() {
    local file unit
    for file in "$config_directory"/cameras/*.toml; do
        [[ -f $file ]] || continue
        unit=plateful-watch@$(basename "$file" .toml).service
        systemctl enable --quiet "$unit"
        is_systemd_running || continue
        systemctl restart "$unit"
        sleep 5 # Invalid settings end the watcher while it starts.
        systemctl is-active --quiet "$unit" || fail "$unit failed to start; run: journalctl --unit $unit"
        log "Started $unit"
    done
}

activate_environment() {
    request_restart
    ln -sfn "$1" "$prefix/current.new"
    mv -T "$prefix/current.new" "$prefix/current"
}

is_systemd_running() { [[ -d /run/systemd/system ]]; }

# Succeeds if the daemon serves on TensorRT, or if the CPU was requested.
has_expected_backend() {
    [[ ! $use_gpu ]] || grep -qiE "^\s*backend\s*=\s*[\"']cpu" "$config_file" ||
        /usr/local/bin/plateful status --json --server "$socket_path" |
        "$system_python" -c 'import json, sys; sys.exit(json.load(sys.stdin)["backend"] != "tensorrt")'
}

start_service() {
    systemctl enable --quiet plateful-data.service plateful.service
    if ! is_systemd_running; then
        log "systemd is not running, so the service starts at the next boot"
        return
    fi
    if [[ -e $prefix/restart-required ]] || ! systemctl is-active --quiet plateful.service ||
        ! has_expected_backend; then
        log "Starting the service; downloading weights and building engines can take several minutes"
        if ! systemctl restart plateful.service; then
            journalctl --unit plateful.service --unit plateful-data.service --lines 15 --no-pager >&2 || true
            [[ $previous_venv && $previous_venv != "$venv" ]] || fail "the service failed to start"
            activate_environment "$previous_venv"
            systemctl restart plateful.service || fail "both this version and the previous one failed to start"
            fail "this version failed to start; rolled back to the previous one"
        fi
        rm -f "$prefix/restart-required"
    fi
    # The initial bundle would otherwise replace the bundle of a restored backup.
    if [[ -e $config_directory/first.plateful ]]; then
        sed -i '/^bundle = "first.plateful"$/d' "$config_file"
        rm "$config_directory/first.plateful"
    fi
    /usr/local/bin/plateful status --server "$socket_path"
    has_expected_backend || fail "the service is running on the CPU, not on TensorRT; run: sudo plateful doctor"
}

parse_options "$@"
check_platform
install -d "$prefix"
exec 9>"$prefix/lock"
flock --nonblock 9 || fail "another installer is running"
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd /

install_packages
check_gpu_modules "$system_python" tensorrt # Fails before the slow build.
build_environment
check_environment
add_users
install_file 755 "$script_directory/plateful" /usr/local/bin/plateful
[[ $is_image ]] || install_service
install_configuration
install_cameras
previous_venv=$(readlink "$prefix/current" || true)
[[ $previous_venv == "$venv" ]] || activate_environment "$venv"
[[ $is_image ]] || start_service
for build_directory in "$prefix"/build-*; do
    [[ $build_directory == "$venv" ]] || rm -rf "$build_directory"
done
[[ $is_image ]] || "$prefix/mount-data" ||
    fail "the migration to /data is incomplete; fix the error above and run the installer again"
[[ $is_image ]] || start_cameras
compgen -G "$config_directory/trusted/*.pub" >/dev/null ||
    log "No key is trusted, so all updates are rejected; see --trust"
log "Installed. Check it with: sudo plateful doctor"
