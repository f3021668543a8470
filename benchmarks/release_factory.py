"""Signed releases for tests and benchmarks."""

import shutil
from pathlib import Path

import safetensors.numpy

from plateful.bundles import signing
from plateful.bundles.bundle import read_bundle, write_bundle
from plateful.inference.default_bundle import create_default_bundle
from tests.support.random_densenet import create_random_weights


class ReleaseFactory:
    """A new signing key, and bundles signed with it, all in `directory`.

    `trust_arguments` are the options that make `plateful serve` trust the key.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.private_key_path = directory / "fleet.key"
        self.public_key_path = directory / "fleet.pub"
        signing.generate_key_pair(self.private_key_path, self.public_key_path)
        self.trust_arguments = ("--trust", str(self.public_key_path))

    def create_unsigned_bundle(self, seed: int) -> Path:
        """Return the path of a bundle with a small random network, cached by `seed`."""
        if not (path := self.directory / f"network-{seed}.plateful").exists():
            weights_path = self.directory / "weights.safetensors"
            safetensors.numpy.save_file(create_random_weights(seed=seed), weights_path)
            create_default_bundle(path, weights_path)
        return path

    def create_release(self, number: int) -> Path:
        """Return the path of release `number`, whose network differs from the previous two."""
        if not (path := self.directory / f"release-{number}.plateful").exists():
            shutil.copyfile(self.create_unsigned_bundle(number % 3), path)
            self.sign_release(path, number)
        return path

    def derive_release(self, source_path: Path, number: int) -> Path:
        """Return the path of release `number`: the source bundle with one more feature masked.

        The different mask makes a device recompute every embedding. Each call overwrites the file.
        """
        source, path = read_bundle(source_path), self.directory / "update.plateful"
        masked = source.with_mask(source.mask & (source.mask.cumsum() != number))
        write_bundle(path, source.manifest, masked.encoders)
        return self.sign_release(path, number)

    def sign_release(self, path: Path, number: int) -> Path:
        """Sign the bundle at `path` in place as release `number`, and return `path`."""
        signing.sign_bundle(path, self.private_key_path, number)
        return path
