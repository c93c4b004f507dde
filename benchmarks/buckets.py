"""Encoding from a bucket to a bucket, with and without a delay on each request. SeaweedFS is the store."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from .chart import Panel
from .harness import Bench, Run, table

DELAY_SECONDS = 0.05
SHARD_TOKENS = 10_000_000
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_EC2_METADATA_DISABLED": "true"}
_METHODS = (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")


def buckets(bench: Bench) -> list[Panel]:
    if not shutil.which("weed"):
        print("\nThe `buckets` suite is left out: it needs SeaweedFS's `weed` on PATH, which conda-forge has.")
        return []
    with _store(bench.folder / "store") as port:
        files = fsspec.filesystem("s3", key="key", secret="secret", endpoint_url=f"http://127.0.0.1:{port}")
        files.mkdir("bench")
        for path in bench.files:
            files.put_file(str(path), f"bench/corpus/{path.name}")
        files.put_file(str(bench.tokenizer), "bench/tokenizer/tokenizer.json")
        files.put_file(str(bench.tokenizer.with_name("tokenizer_config.json")), "bench/tokenizer/tokenizer_config.json")
        proxies = {delay: _start_proxy(port, delay) for delay in (0, DELAY_SECONDS)}

        def encode(delay: float, flags: list[object]) -> Run:
            with contextlib.suppress(FileNotFoundError):
                files.invalidate_cache()
                files.rm("bench/out", recursive=True)
            places = {"train_file": "corpus", "tokenizer_name": "tokenizer", "output_dir": "out"}
            urls = [word for flag, name in places.items() for word in (f"--{flag}", f"s3://bench/{name}")]
            words = [sys.executable, "-m", "tokenmill", "encode", *urls, "--val_fraction", 0, *flags]
            endpoint = f"http://127.0.0.1:{proxies[delay]}"
            return bench.run(
                [*words, "--work_dir", bench.folder / "work"], (), AWS_ENDPOINT_URL=endpoint, **CREDENTIALS
            )

        def row(name: str, options: dict[str, Any]) -> str:
            flags = [word for key, value in options.items() for word in (f"--{key}", value)]
            jobs = {
                "local": lambda: bench.encode(sorted(bench.files, key=lambda path: path.name), **options),
                "near": lambda: encode(0, flags),
                "far": lambda: encode(DELAY_SECONDS, flags),
            }
            local, near, far = bench.compare(jobs).values()
            files.invalidate_cache()
            splits = json.loads(files.cat_file("bench/out/tokens/meta.json"))["splits"]
            verdict = bench.agree("ids in a bucket", splits == bench.read("encoded/tokens/meta.json")["splits"])
            ratio = far.seconds / near.seconds
            return f"{name} | {local.seconds:.1f} s | {near.seconds:.1f} s | {far} | {ratio:.2f}x | {verdict}"

        layouts = {"One file": {}, f"Shards of {SHARD_TOKENS:,} tokens": {"shard_tokens": SHARD_TOKENS}}
        header = f"Output | On disk | In a bucket | With {1000 * DELAY_SECONDS:.0f} ms a request | Peak | Ratio | Ids"
        table("From a bucket to a bucket", header, (row(*layout) for layout in layouts.items()))
    return []


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def _store(folder: Path) -> Iterator[int]:
    """Gives the port of its S3 interface."""
    folder.mkdir()
    ports = {
        f"{part}.port{kind}": _free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    identity = {"name": "bench", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += [f"-dir={folder}", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0", "-volume.max=64"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_listening(ports["s3.port"]):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} failed.")
                time.sleep(0.2)
            yield ports["s3.port"]
        finally:
            server.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _start_proxy(store_port: int, delay: float) -> int:
    """It holds back the start of each request. Returns its port."""

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 20):
                if delay and data.startswith(_METHODS):
                    await asyncio.sleep(delay)
                writer.write(data)
                await writer.drain()

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_store, to_store = await asyncio.open_connection("127.0.0.1", store_port, limit=1 << 20)
        await asyncio.gather(forward(from_client, to_store, delay), forward(from_store, to_client, 0))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0, limit=1 << 20))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]
