"""Detects an NVIDIA GPU without loading any NVIDIA library."""

from pathlib import Path

_GPU_PATH_PATTERNS = (
    "dev/nvidia[0-9]*",
    "dev/nvgpu",  # Jetson
    "dev/nvhost-gpu",  # Jetson
    "etc/nv_tegra_release",  # Jetson, even if its driver is not loaded
    "usr/lib/wsl/lib/libcuda.so*",
)
_NVIDIA_PCI_VENDOR_ID = "0x10de"
_DISPLAY_CONTROLLER_PCI_CLASS = "0x03"


def _file_starts_with(path: Path, prefix: str) -> bool:
    try:
        return path.read_text().startswith(prefix)
    except OSError:
        return False


def is_gpu_present(root: Path = Path("/")) -> bool:
    """Return whether this machine is a Jetson or has an NVIDIA GPU, functional or not."""
    return any(any(root.glob(pattern)) for pattern in _GPU_PATH_PATTERNS) or any(
        _file_starts_with(pci_device / "vendor", _NVIDIA_PCI_VENDOR_ID)
        and _file_starts_with(pci_device / "class", _DISPLAY_CONTROLLER_PCI_CLASS)
        for pci_device in root.glob("sys/bus/pci/devices/*")
    )
