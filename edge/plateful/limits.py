"""The limits on inputs, queues and time. docs/limits.md explains them to users.

A value whose docstring gives no derivation is a heuristic.
"""

from plateful.errors import ImageTooLarge

MIB = 1 << 20

MAX_IMAGE_BYTES = 64 * MIB
MAX_IMAGE_PIXELS = 210_000_000
"""For JPEG, which is decoded at a reduced scale: a 200 MP phone image is accepted."""
MAX_FULL_SCALE_PIXELS = 64_000_000
"""For images that are decoded at full scale: other formats, and progressive JPEG."""
MAX_ICC_PROFILE_BYTES = 8 * MIB
"""A larger colour profile is ignored."""
MAX_IMAGE_SIDE_PIXELS = 65_535
"""The maximum width and height. Decoders allocate per row and per column as well as per pixel."""
MAX_DECODE_BYTES = 384 * MIB
"""The working memory of all concurrent decodes. An image that needs more is decoded alone."""
MAX_MESSAGE_BYTES = MAX_IMAGE_BYTES + MIB
"""A message with one image."""
MAX_REQUEST_BYTES = 112 * MIB
"""A request with all its views: three raw 12 MP frames fit."""
MAX_FIELD_BYTES = MIB
"""The parsed fields of a request, without its images; also any one string of a bulk request."""
MAX_BULK_FIELD_BYTES = 256 * MIB
"""The parsed fields of a request that lists up to `MAX_REQUEST_ITEMS` classes or samples."""
SMALL_MESSAGE_BYTES = MIB
"""A message up to this size, such as a raw VGA frame, does not count towards the queue size."""
MAX_BUNDLE_BYTES = 2048 * MIB
MAX_MANIFEST_BYTES = 96 * MIB
"""A pack's manifest, which lists every image."""
CHUNK_BYTES = MIB
"""One message of a streamed file."""
MAX_RESPONSE_LIST_BYTES = 3 * MIB
"""The total size of a response's lists, so that it stays within gRPC's default limit of 4 MiB."""
MAX_TABLE_BYTES = 32 * MIB

MAX_LEARN_IMAGES = 200_000
MAX_TIME_SECONDS = 253_402_300_799
"""A sample's Unix time: the end of the year 9999, the maximum of google.protobuf.Timestamp."""
MAX_NAME_LENGTH = 200
"""A label, a menu's name, an attribute's key or a request id."""
MAX_IMAGE_NAME_LENGTH = 1000
"""An image's name; a longer one is truncated at the start."""
MAX_ATTRIBUTES_BYTES = 4096
MAX_REQUEST_ITEMS = 50_000
MAX_NAMED_CLASSES = 2000
"""The classes that are recognised by name."""

MAX_CANDIDATES = 100
MAX_MATCHES = 20
MAX_VIEWS = 8
"""Images of one item that are classified together."""
MAX_SHELVES = 8
"""The pairs of images in one DiffShelves call."""
MAX_DETECTIONS = 256
"""The boxes of one image, annotated or detected. Their JSON fits in a JPEG comment of 64 KiB."""
MAX_HEAD_TRAYS, MAX_HEAD_BACKGROUNDS = 128, 32
"""The newest annotated trays and background-only images that the detection head is fitted to."""
MAX_HEAD_CLASSES = 128
MIN_BOX_PIXELS = 4
"""The minimum width and height of a box."""
MAX_PAGE_SIZE = 500
MAX_LISTED_EDITS = 100
"""For each change in a response, which keeps a page of the history small."""
MAX_FLAGS = 10_000
MAX_QUEUED_CALLS = 32
"""The calls that may be queued on each executor."""
MAX_QUEUED_BYTES = 256 * MIB
"""The requests that are queued or being processed: once for classification, once for the rest."""
MAX_UNREAD_CALLS = 512
"""The unary calls, and separately the streams, that may wait for their request to be read."""
RECEIVE_GROWTH_BYTES = 448 * MIB
"""The unbudgeted memory growth beyond which calls that are still sending get `Overloaded`."""
STREAM_TIMEOUT_SECONDS = 300
"""A stream that makes no progress for this long is ended, except ClassifyStream."""
ENGINE_TIMEOUT_SECONDS = 30
"""An engine that takes this long for one batch is considered hung."""
DETECTOR_WAIT_SECONDS = 150
"""The longest wait of a call for the detector to load; below a bill's default deadline."""

DEFAULT_STORAGE_BUDGET_BYTES = 16_000 * MIB
"""The default budget for stored images and their embeddings."""
MAX_REVIEW_ENTRIES, MAX_REVIEW_BYTES = 1000, 256 * MIB
"""The review queue, which is also limited to a quarter of the storage budget."""
DEFAULT_REVIEW_DAYS = 30
"""The default age at which a review entry is erased."""
DEFAULT_DECISION_LOG_BYTES = 512 * MIB
DEFAULT_DECISION_DAYS = 120
"""The usual period in which a card payment can be disputed."""
MAX_STATISTICS_DAYS = 400
MAX_BUFFERED_DECISION_ITEMS = 20_000
"""The items of the decisions that wait in memory to be logged."""
MAX_BUFFERED_DECISION_IMAGE_BYTES = 128 * MIB

DEFAULT_OUTBOX_EVENTS, MAX_OUTBOX_EVENTS, MAX_OUTBOX_BYTES = 10_000, 100_000, 512 * MIB
"""The events of `plateful watch` that wait for one receiver."""
MAX_FRAME_AGE_SECONDS = 10
"""A live frame that has waited this long for the daemon is no longer classified."""
MAX_WAITING_SHELF_PAIRS = 16
MAX_DRAWN_BILLS = 200
"""The images of bills in the directory of `plateful watch --draw`."""


def check_image_bytes(size: int) -> None:
    """Raise `ImageTooLarge` if `size` exceeds `MAX_IMAGE_BYTES`."""
    if size > MAX_IMAGE_BYTES:
        raise ImageTooLarge(f"the image is over {MAX_IMAGE_BYTES // MIB} MiB: it has {size} bytes")
