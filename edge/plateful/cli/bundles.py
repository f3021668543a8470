"""The commands that prepare a release: `keygen`, `add-detector`, `prebuild` and `sign`."""

import tempfile
from pathlib import Path
from typing import Literal

import click

from plateful.cli.output import EXISTING_FILE, Output, json_option, print_line
from plateful.cli.serve import precision_option
from plateful.cli.update import RELEASE_RANGE
from plateful.errors import FileExists, NoWeights


@click.command("keygen")
@click.argument("name")
def generate_keys(name: str) -> None:
    """Write NAME.key, which signs bundles, and NAME.pub, for devices to --trust."""
    from plateful.bundles import signing

    private_key_path, public_key_path = Path(f"{name}.key"), Path(f"{name}.pub")
    if public_key_path.exists():
        raise FileExists(f"{public_key_path} exists and was not overwritten; choose another name")
    signing.generate_key_pair(private_key_path, public_key_path)
    print_line(f"Wrote {private_key_path}, which must stay secret, and {public_key_path}.")


@click.command("sign")
@click.argument("file", type=EXISTING_FILE)
@click.option("--key", type=EXISTING_FILE, required=True, help="NAME.key from `plateful keygen`.")
@click.option(
    "--release",
    type=RELEASE_RANGE,
    required=True,
    help="Greater than the devices' active release.",
)
def sign_bundle(file: Path, key: Path, release: int) -> None:
    """Set a bundle's release number and sign it, in place."""
    from plateful.bundles import signing

    signing.sign_bundle(file, key, release)
    print_line(f"Signed {file} as release {release}.")


_weights_option = click.option(
    "--weights",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Take the detector's weights from this directory of `plateful weights download`.",
)


@click.command("add-detector")
@click.argument("file", type=EXISTING_FILE)
@_weights_option
@json_option
def add_default_detector(file: Path, weights: Path | None, as_json: bool) -> None:
    """Add the default detector to a bundle, in place, for devices that cannot download it.

    Run `prebuild` and `sign` afterwards.
    """
    from plateful.bundles.bundle import add_detector, read_bundle
    from plateful.inference.detector_loader import DefaultDetector

    bundle = read_bundle(file)
    with tempfile.TemporaryDirectory() as directory:
        detector = DefaultDetector(Path(directory, "detector"), weights).load_model()
        add_detector(bundle, detector)
    Output(as_json).print_record(
        {"file": str(file), "detector": detector.name},
        f"Added the detector {detector.name} to {file}, which is now unsigned.",
    )


@click.command("prebuild")
@click.argument("file", type=EXISTING_FILE)
@precision_option
@_weights_option
def prebuild_engine(
    file: Path, precision: Literal["auto", "int8", "float"], weights: Path | None
) -> None:
    """Add this Jetson's TensorRT engines to a bundle, in place. Sign the bundle afterwards.

    Devices with the same GPU and TensorRT version then skip the build.
    """
    from plateful.bundles.bundle import copy_bundle, read_bundle
    from plateful.inference.detector_loader import DefaultDetector
    from plateful.inference.detector_network import open_network
    from plateful.inference.extractor import open_extractor
    from plateful.system.files import write_file_atomically

    bundle = read_bundle(file)
    with tempfile.TemporaryDirectory() as cache_directory:
        engine = open_extractor(bundle, Path(cache_directory), "tensorrt", precision).engine
        engine.close()
        default = DefaultDetector(Path(cache_directory, "detector"), weights)
        try:
            detector = bundle.share_engine_cache(bundle.detector or default.load_model())
        except NoWeights as error:
            print_line(f"Devices will build the detector's engine themselves: {error}")
        else:
            open_network(detector, Path(cache_directory), "tensorrt", precision).engine.close()
        plans = list(Path(cache_directory).glob("*.plan"))
        with write_file_atomically(file) as output_file:
            copy_bundle(bundle, output_file, bundle.manifest.release, plans)
    engines = "an engine" if len(plans) == 1 else f"{len(plans)} engines"
    print_line(f"Added {engines} for {engine.device} to {file}, which is now unsigned.")


COMMANDS = [generate_keys, sign_bundle, add_default_detector, prebuild_engine]
