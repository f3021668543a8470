"""Writes decisions-N.zip for the current format N: `python tests/stored/make_decisions.py`.

Version 0.1.0 had no decision log. The first version with one wrote decisions-1.zip.
"""

import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from plateful.domain.decisions import DecisionLogOptions
from plateful.services.decision_log import DecisionLog
from plateful.storage import decision_file
from plateful.storage.database import Database
from plateful.v1.decisions_pb2 import Decision

SECONDS = 1_799_409_780

if __name__ == "__main__":
    item = {"class_id": "1", "label": "pizza", "price": "12.00", "quantity": 1}
    decision = Decision(
        id="a" * 24, time={"seconds": SECONDS}, method="Classify", price="12.00", items=[item]
    )
    output_path = Path(__file__).with_name(f"decisions-{decision_file.FORMAT_VERSION}.zip")
    with tempfile.TemporaryDirectory() as directory:
        with (
            closing(Database(Path(directory, "lessons.sqlite"))) as database,
            closing(DecisionLog(database, DecisionLogOptions())) as log,
        ):
            log.append(lambda: decision, SECONDS * 10**6)
        with zipfile.ZipFile(output_path, "x", zipfile.ZIP_DEFLATED) as archive:
            archive.write(Path(directory, decision_file.FILE_NAME), decision_file.FILE_NAME)
