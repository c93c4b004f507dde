"""What one visitor may ask of a server that many share."""

from typing import Any

MAX_UPLOAD_MB = 20
MAX_UPLOAD_BYTES = MAX_UPLOAD_MB * 10**6
FILE_TYPES = (".txt", ".md", ".jsonl", ".json", ".csv", ".tsv")
MIN_VOCAB_SIZE = 512
MAX_VOCAB_SIZE = 65_536
MAX_SPECIAL_TOKENS = 32
MAX_TOKEN_CHARS = 64
MAX_TEXT_CHARS = 10_000
MAX_JOBS = 1
MAX_WAITING = 16
# For every event but a training, so that nothing else waits in the queue or fills it.
AT_ONCE: dict[str, Any] = {"queue": False, "show_progress": "hidden", "trigger_mode": "always_last"}
MAX_SESSIONS = 1000  # Gradio keeps what it last sent to each, which may be a report and its download
KEPT_SECONDS = 3600
