"""The `plateful demo` command: learning and classification end to end, with a real daemon."""

import tempfile
from collections import defaultdict
from pathlib import Path

import click

from plateful.cli.output import Output, collect_images, print_line, track_progress
from plateful.cli.teach import print_learn_response
from plateful.client import Client
from plateful.domain import names
from plateful.domain.models import MODEL_NAMES
from plateful.errors import BadPhoto, BadRequest
from plateful.formats import image_directories
from plateful.testing.daemon_process import launch_daemon
from plateful.v1.kiosk_pb2 import ClassifyResponse

_MAX_IMAGES_PER_CLASS = 16
"""This and the next two are heuristics that keep the demo short."""
_SYNTHETIC_IMAGES_PER_CLASS = 8
_HOLDOUT_STRIDE = 4


@click.command("demo")
@click.argument(
    "image_directory", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--weights", type=click.Path(exists=True), help="As for `plateful serve`.")
@click.option("--model", type=click.Choice(MODEL_NAMES, False), help="As for `plateful serve`.")
def run_demo(image_directory: Path | None, **settings: str | None) -> None:
    """Teach a temporary daemon, classify held-out images, kill it, and classify again.

    IMAGE_DIRECTORY has one subdirectory of images for each class.
    """
    with tempfile.TemporaryDirectory(prefix="plateful-demo-") as temporary_directory:
        if image_directory is None:
            print_line("No image directory was given, so the demo uses synthetic images.")
            image_directory = _generate_dataset(Path(temporary_directory, "synthetic"))
        training_samples, held_out_samples = _split_dataset(image_directory)
        print_line(
            f"Teaching {len(training_samples)} images from {image_directory}, "
            f"and holding out {len(held_out_samples)}."
        )
        data_directory = Path(temporary_directory, "data")
        options = [f"--{name}={value}" for name, value in settings.items() if value]
        with launch_daemon(data_directory, *options) as daemon:
            response = daemon.client.learn(
                track_progress(training_samples, len(training_samples), "Teaching"),
                skip_bad_photos=True,
            )
            for skipped in response.skipped:
                print_line(f"{skipped.name}: {skipped.error.message}", to_stderr=True)
            print_learn_response(Output(as_json=False), response)
            expected_results = _evaluate_samples(daemon.client, held_out_samples)
            print_line("Killing the daemon to simulate a crash, and restarting it.")
            daemon.kill()
        with launch_daemon(data_directory, *options) as daemon:
            if _evaluate_samples(daemon.client, held_out_samples) != expected_results:
                raise click.ClickException("the predictions changed across the restart")
        print_line("The predictions are the same after the restart.")


def _generate_dataset(directory: Path) -> Path:
    from plateful.imaging.synthetic_dishes import DISHES, draw_dish

    for dish in DISHES:
        (directory / dish).mkdir(parents=True)
        for seed in range(_SYNTHETIC_IMAGES_PER_CLASS):
            draw_dish(dish, seed).save(directory / dish / f"{seed}.jpg")
    return directory


def _split_dataset(root: Path) -> tuple[list[tuple[str, Path]], list[tuple[str, Path]]]:
    """Return the training and the held-out samples. Every fourth image is held out."""
    samples_by_label = defaultdict(list)
    label_by_path = image_directories.label_by_directory(root, collect_images([root]))
    for image_path, label in label_by_path.items():
        samples_by_label[label].append((label, image_path))
    indexed_samples = [
        pair
        for samples in samples_by_label.values()
        for pair in enumerate(samples[:_MAX_IMAGES_PER_CLASS])
    ]
    held_out_samples = [sample for index, sample in indexed_samples if index % _HOLDOUT_STRIDE == 1]
    if not held_out_samples:
        raise BadRequest(f"{root} needs one subdirectory per class, with at least two images")
    training_samples = [sample for index, sample in indexed_samples if index % _HOLDOUT_STRIDE != 1]
    return training_samples, held_out_samples


def _evaluate_samples(
    client: Client, held_out_samples: list[tuple[str, Path]]
) -> list[tuple[str, ClassifyResponse]]:
    """Return each sample's expected label and prediction, and print the accuracy."""
    results = []
    for label, image_path in track_progress(held_out_samples, len(held_out_samples), "Classifying"):
        try:
            response = client.classify(image_path)
        except BadPhoto as error:
            print_line(f"{names.format_path(image_path)}: {error}", to_stderr=True)
        else:
            response.ClearField("decision_id")  # It differs in every response.
            results.append((names.normalize_name(label), response))
    top1_count = sum(
        label == candidate.label for label, result in results for candidate in result.candidates[:1]
    )
    is_correct = [label == result.label for label, result in results if result.label]
    print_line(
        f"Of {len(results)} held-out images, {top1_count} have the correct class first. The device "
        f"returned a label for {len(is_correct)}, and {sum(is_correct)} of those are correct."
    )
    return results


COMMANDS = [run_demo]
