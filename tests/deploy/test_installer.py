"""deploy/jetson/install.sh in a disposable root, with stubs for pip, apt and NVIDIA's software."""

import os
import sys

import pytest

from plateful.bundles import signing

# Creates environments that run this interpreter. `pip download` yields an empty pycuda source
# archive, and `pip install` records the build configuration that it would have used.
PYTHON_STUB = """#!/bin/bash
case "$1 $2 $3" in
'-m venv '*)
    install -D "$0" "${{@: -1}}/bin/python"
    install /opt/plateful-stub "${{@: -1}}/bin/plateful" ;;
'-m pip download') tar -C /opt -czf "${{@: -2:1}}/pycuda-1.tar.gz" stubs ;;
'-m pip install') for path; do cat "$path/siteconf.py" 2>/dev/null || true; done >/opt/siteconf ;;
*) PYTHONPATH=/opt/stubs:{python_path} exec {executable} "$@" ;;
esac
"""
# The daemon's backend is whatever /opt/backend contained at the last restart.
SYSTEMCTL_STUB = """#!/bin/sh
[ "$1" != restart ] || { /opt/plateful/mount-data; cp /opt/backend /run/backend; }
"""
PLATEFUL_STUB = """#!/bin/sh
echo "{\\"backend\\": \\"$(cat /run/backend)\\"}"
"""
MISSING_LIBRARY = "raise ImportError('{}: cannot open shared object file: No such file')"


@pytest.fixture
def root(device_root, jetson):
    # A virtual environment's interpreter may be a symlink to the path that the stub replaces.
    executable = os.path.realpath(sys.executable)
    python_path = os.pathsep.join([str(jetson.parents[1] / "edge"), *filter(None, sys.path)])
    python_stub = PYTHON_STUB.format(executable=executable, python_path=python_path)
    programs = {
        "/usr/bin/python3": python_stub,
        "/usr/bin/systemctl": SYSTEMCTL_STUB,
        "/usr/bin/apt-get": "#!/bin/sh\n",
        "/usr/bin/nvcc": "#!/bin/sh\necho release 12.6\n",
        "/opt/plateful-stub": PLATEFUL_STUB,
    }
    device_root.write_files(programs, mode=0o755)
    device_root.write_files(
        {
            "/etc/nv_tegra_release": "# R36 (release)",
            "/run/systemd/system/stub": "",
            "/opt/backend": "tensorrt",
            "/opt/stubs/tensorrt.py": "",
            "/opt/stubs/pycuda/__init__.py": "",
            "/opt/stubs/pycuda/driver.py": "",
        }
    )
    return device_root


@pytest.fixture
def run_installer(root, jetson):
    def run_script(*options, expected_status=0):
        result = root.run(jetson / "install.sh", *options)
        assert result.returncode == expected_status, result.stdout + result.stderr
        assert ("Installed." in result.stdout) == (expected_status == 0)
        return result.stdout + result.stderr

    return run_script


@pytest.mark.parametrize(
    ("module_file", "library", "package"),
    [
        ("tensorrt.py", "libnvdla_compiler.so", "nvidia-l4t-dla-compiler"),
        ("pycuda/driver.py", "libcuda.so.1", "nvidia-l4t-cuda"),
    ],
)
def test_missing_driver_library_fails_and_names_package(
    root, run_installer, module_file, library, package
):
    root.write_files({f"/opt/stubs/{module_file}": MISSING_LIBRARY.format(library)})
    assert f"sudo apt install {package}" in run_installer(expected_status=1)
    assert not root.get_path("/opt/plateful/current").is_symlink()


def test_image_build_requires_no_driver_and_ignores_data_partition(root, run_installer):
    root.mount_data_partition()
    root.write_files({"/opt/stubs/tensorrt.py": MISSING_LIBRARY.format("libnvinfer.so.10")})
    assert "sudo apt install nvidia-jetpack" in run_installer("--image", expected_status=1)
    root.write_files(
        {
            "/opt/stubs/tensorrt.py": "raise ImportError('/lib/libnvos.so: file too short')",
            "/opt/stubs/pycuda/driver.py": MISSING_LIBRARY.format("libcuda.so.1"),
        }
    )
    assert "host must provide nvidia-l4t-cuda" in run_installer("--image")
    assert root.get_path("/opt/siteconf").read_text().strip() == "CUDA_ENABLE_CURAND = False"
    assert root.get_path("/etc/plateful/plateful.toml").exists()
    assert not root.get_path("/data/plateful").exists()


def test_cpu_fallback_fails_until_daemon_restarts_on_tensorrt(root, run_installer):
    root.write_files({"/opt/backend": "openvino"})
    assert "running on the CPU" in run_installer(expected_status=1)
    root.write_files({"/opt/backend": "tensorrt"})
    assert "Starting the service" in run_installer()
    assert "Starting the service" not in run_installer()


def test_reinstall_after_system_update_keeps_samples_keys_and_settings(
    root, run_installer, tmp_path
):
    signing.generate_key_pair(tmp_path / "fleet.key", tmp_path / "fleet.pub")
    root.write_files({"/var/lib/plateful/lessons.sqlite": "samples"})
    root.write_files({"/etc/plateful/plateful.toml": "storage_mib = 7"})
    root.mount_data_partition()
    run_installer("--cpu", "--trust", tmp_path / "fleet.pub")
    root.erase_root_state()
    run_installer("--cpu")
    assert root.read_files("/var/lib/plateful") == {"lessons.sqlite": "samples"}
    assert root.read_files("/etc/plateful") == {
        "plateful.toml": "storage_mib = 7",
        "trusted/fleet.pub": (tmp_path / "fleet.pub").read_text(),
    }


def test_incomplete_migration_fails_after_service_starts(root, run_installer):
    root.write_files({"/var/lib/plateful/lessons.sqlite": "x" * (5 << 20)})
    root.mount_data_partition(size_mib=4)
    assert "migration to /data is incomplete" in run_installer("--cpu", expected_status=1)
    assert root.get_path("/run/backend").exists()


def test_invalid_key_is_rejected_before_activation(root, run_installer, tmp_path):
    (key_file := tmp_path / "invalid.pub").write_text("invalid")
    assert str(key_file) in run_installer("--cpu", "--trust", key_file, expected_status=1)
    assert not root.get_path("/opt/plateful/current").is_symlink()


def test_model_and_weights_are_written_to_the_settings_once(root, run_installer, tmp_path):
    assert "accurate or fast" in run_installer("--model", "best", expected_status=1)
    assert "model.safetensors" in run_installer("--weights", tmp_path, expected_status=1)
    (directory := tmp_path / "offline").mkdir()
    (directory / "model.safetensors").write_text("weights")
    root.write_files({"/etc/plateful/plateful.toml": "model = 'accurate'\nstorage_mib = 7"})
    options = "--cpu", "--model", "fast", "--weights", directory
    run_installer(*options)
    assert "Starting the service" not in run_installer(*options)
    assert root.read_files("/etc/plateful") == {
        "plateful.toml": 'storage_mib = 7\nweights = "weights"\nmodel = "fast"\n',
        "weights/model.safetensors": "weights",
    }


def test_camera_settings_are_private_and_enable_their_unit(root, run_installer, tmp_path):
    stubs = {"systemctl": 'echo "$@" >>/opt/calls/log', "sleep": ""}
    root.write_files({f"/usr/bin/{k}": f"#!/bin/sh\n{v}" for k, v in stubs.items()}, mode=0o755)
    root.write_files({"/opt/calls/log": "", "/run/backend": "cpu"})
    (settings_path := tmp_path / "till-1.toml").write_text('source = "csi:0"')
    run_installer("--cpu", "--camera", settings_path)
    status = root.run("stat", "-c", "%a %U:%G", "/etc/plateful/cameras/till-1.toml")
    assert status.stdout == "640 root:plateful-watch\n"
    assert "plateful-kiosk" in root.run("id", "plateful-watch").stdout
    calls = root.read_files("/opt/calls")["log"]
    assert "enable --quiet plateful-watch@till-1.service" in calls
    assert "restart plateful-watch@till-1.service" in calls
