"""A disposable copy of the host's root file system, in which tests run the deployment scripts."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

# The directories that the scripts modify are overlays on a tmpfs. Nothing reaches the host's.
_SETUP_SCRIPT = """
    mount -t tmpfs tmpfs "$1"
    cd "$1"
    mkdir -p root/data root/run
    for path in /*; do
        case $path in
        /data | /run) ;;
        /etc | /opt | /usr | /var)
            mkdir -p "root$path" "upper$path" "work$path"
            mount -t overlay -o "lowerdir=$path,upperdir=upper$path,workdir=work$path" \
                overlay "root$path" ;;
        *)
            if [ -L "$path" ]; then cp -P "$path" root
            elif [ -d "$path" ]; then mkdir "root$path"; mount --rbind "$path" "root$path"
            fi ;;
        esac
    done
    rm -rf root/etc/plateful root/var/lib/plateful root/opt/plateful
    exec chroot root sh -c 'echo ready; read -r _'
"""


class DeviceRoot:
    """A mount namespace and chroot, kept alive by the process `pid`."""

    def __init__(self, pid, work_directory):
        self.command_prefix = ["nsenter", f"--target={pid}", "--mount", "--root", "--wd"]
        self._root = Path(f"/proc/{pid}/root")
        self._work_directory = work_directory

    def get_path(self, path):
        """Return the host's path to the absolute `path` inside the root."""
        return self._root / path.lstrip("/")

    def run(self, *command):
        return subprocess.run([*self.command_prefix, *command], capture_output=True, text=True)

    def run_shell(self, script):
        """Return the output of a shell script, which must succeed."""
        result = self.run("sh", "-ec", script)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def write_files(self, files, mode=0o644):
        for name, text in files.items():
            path = self.get_path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_text(text)
            path.chmod(mode)

    def read_files(self, directory):
        """Return the text of each file under `directory`, by relative path."""
        base = self.get_path(directory)
        return {str(p.relative_to(base)): p.read_text() for p in base.rglob("*") if p.is_file()}

    def mount_data_partition(self, size_mib=16):
        """Mount a new ext4 file system at /data."""
        image = self._work_directory / "data.img"
        self.run_shell(f"truncate -s {size_mib}M {image}; mkfs.ext4 -q {image}")
        if (result := self.run("mount", "-o", "loop", image, "/data")).returncode:
            pytest.skip(f"requires permission to mount a loop device: {result.stderr}")

    def drop_bind_mounts(self):
        """Simulate a reboot."""
        self.run_shell("umount -q /var/lib/plateful /etc/plateful || true")

    def erase_root_state(self):
        """Simulate an A/B system update."""
        self.drop_bind_mounts()
        self.run_shell("rm -rf /var/lib/plateful* /etc/plateful*")


@contextmanager
def open_device_root(work_directory):
    """Yield a `DeviceRoot`, or skip the test without permission to mount."""
    (mount_point := work_directory / "root").mkdir()
    command = ["unshare", "--mount", "sh", "-ec", _SETUP_SCRIPT, "sh", mount_point]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        if not process.stdout.readline():
            pytest.skip(f"requires permission to mount an overlay: {process.stderr.read()}")
        yield DeviceRoot(process.pid, work_directory)
