"""Stages bundles on a device that runs in the test's process."""

import shutil


def upload_bundle(device, bundle_path):
    """Return the path of a copy of `bundle_path` in the device's bundle directory."""
    return shutil.copy(bundle_path, device.data_directory.bundle_directory / "upload")


def stage_bundle(device, bundle_path):
    """Upload `bundle_path`, and run all steps of its staging."""
    list(device.stage(upload_bundle(device, bundle_path)))
