"""The targets of `plateful watch`: bills of a synthetic video, idle CPU time, and memory.

`python -m benchmarks.watch [--model fast] [bills] [idle] [memory]`

The daemon is taught `kiosk/teach`. Every row runs the command itself on an H.264 file.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from google.protobuf.json_format import ParseDict
from PIL import Image

from benchmarks import common, detection
from benchmarks.synthetic_video import SyntheticVideo, write_video
from plateful.client import Client
from plateful.formats.annotations import Annotation
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse

_COUNTER_LEVEL = 110
_IDLE_CLIP_SECONDS, _IDLE_SECONDS, _IDLE_FRAME_RATE = 2, 120, 30
_MEMORY_SECONDS, _MEMORY_PERIOD_SECONDS = 3600, 60


def _load_tray(annotation: Annotation) -> Any:
    return np.asarray(Image.open(annotation.image_path).convert("RGB"))


def _start_watcher(client: Client, path: Path) -> "subprocess.Popen[bytes]":
    command = sys.executable, "-m", "plateful", "watch", "--json", "--server", client.target
    return subprocess.Popen([*command, path], stdout=subprocess.PIPE)


def _write_looped_video(video: SyntheticVideo, seconds: int, **options: str) -> Path:
    """Return a file that repeats `video` for `seconds`, of which only one period is encoded."""
    clip_path, path = (common.create_temporary_directory() / "video.mp4" for _ in range(2))
    write_video(clip_path, video, video.frame_rate, {"preset": "veryfast", **options})
    with av.open(path, "w") as output:
        for index in range(round(seconds / video.seconds)):
            with av.open(clip_path) as clip:
                stream = clip.streams.video[0]
                if not index:
                    output_stream = output.add_stream_from_template(stream)
                for packet in clip.demux(stream):
                    if packet.pts is not None and packet.dts is not None and stream.duration:
                        packet.pts += index * stream.duration
                        packet.dts += index * stream.duration
                        packet.stream = output_stream
                        output.mux(packet)
    return path


def measure_bills(client: Client, annotations: list[Annotation]) -> None:
    """Print the accuracy of the video's bills and of the photographs', and the bills' delay."""
    trays = list(map(_load_tray, annotations))
    video, rest_times = SyntheticVideo(np.full_like(trays[0], _COUNTER_LEVEL)), []
    for tray in trays:
        video.add_rest(1)
        rest_times.append(video.add_visit(tray))
    write_video(path := common.create_temporary_directory() / "trays.mp4", video, video.frame_rate)
    records = list(map(json.loads, _start_watcher(client, path).communicate()[0].splitlines()))
    bills = [record for record in records if record["type"] == "bill"]
    tray_count = len({bill["tray_id"] for bill in bills})
    print(f"{len(trays)} trays: {len(records)} events, {len(bills)} bills, {tray_count} tray ids")
    delays = np.subtract([bill["video_seconds"] for bill in bills], rest_times)
    print(f"Delay after coming to rest: {delays.min():.2f} to {delays.max():.2f} s of video")
    for item in (item for bill in bills for item in bill["items"]):
        item["box"] = dict(zip(("left", "top", "right", "bottom"), item["box"], strict=True))
    responses = {
        "Video": [ParseDict(bill, ClassifyItemsResponse(), True) for bill in bills],
        "Photographs": [client.classify_items(annotation.image_path) for annotation in annotations],
    }
    common.print_table(
        ["Input", "F1", "Bills", "Correct", "Flagged", "Wrong with no flag", "Confidence", "Exact"],
        ([name, *detection.summarize_bills(annotations, rows)] for name, rows in responses.items()),
    )


def measure_idle_cpu(client: Client, _: list[Annotation]) -> None:
    """Print the CPU time for two minutes of an empty counter at 30 fps, including the start-up."""
    texture = np.random.default_rng(0).integers(70, 150, (135, 30), np.uint8)
    counter = np.asarray(Image.fromarray(texture).resize((1920, 1080)).convert("RGB"))
    video = SyntheticVideo(counter, _IDLE_FRAME_RATE)
    video.add_rest(_IDLE_CLIP_SECONDS)
    path = _write_looped_video(video, _IDLE_SECONDS, b="6M", bf="0")
    usage = os.wait4(_start_watcher(client, path).pid, 0)[2]
    megabits = path.stat().st_size * 8 / 1e6 / _IDLE_SECONDS
    core_fraction = (usage.ru_utime + usage.ru_stime) / _IDLE_SECONDS
    print(f"Idle at 1080p and {megabits:.1f} Mbit/s: {core_fraction:.0%} of a core")


def measure_memory(client: Client, annotations: list[Annotation]) -> None:
    """Print the watcher's resident memory over an hour of video with one tray a minute."""
    tray = _load_tray(annotations[0])[::2, ::2]
    video = SyntheticVideo(np.full_like(tray, _COUNTER_LEVEL))
    video.add_rest(1)
    video.add_visit(tray)
    video.add_rest(_MEMORY_PERIOD_SECONDS - video.seconds)

    def sample_memory() -> Iterator[float]:
        with _start_watcher(client, _write_looped_video(video, _MEMORY_SECONDS)) as process:
            for _ in process.stdout or ():
                yield psutil.Process(process.pid).memory_info().rss / 1e6

    sizes = list(sample_memory())
    samples = ", ".join(f"{size:.0f}" for size in (*sizes[::10], sizes[-1]))
    print(f"{len(sizes)} events; RSS in MB at every tenth and at the last: {samples}")


def main() -> None:
    """Run the measurements that the arguments name, or all of them."""
    measurements = {"bills": measure_bills, "idle": measure_idle_cpu, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(measurements))
    parser.add_argument("--model", choices=["accurate", "fast"], default="accurate")
    arguments = parser.parse_args()
    bundle = common.get_default_bundle(arguments.model)
    with common.start_daemon(bundle=bundle, module="benchmarks.output_cache") as daemon:
        annotations = detection.teach_row(daemon.client, "kiosk", 0)
        for name in arguments.names or measurements:
            measurements[name](daemon.client, annotations)


if __name__ == "__main__":
    main()
