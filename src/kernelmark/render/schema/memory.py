"""The record of a report's memory."""

from __future__ import annotations

from kernelmark.model.memory import Memory
from kernelmark.render.schema import Record


def memory_record(memory: Memory) -> Record:
    return {
        "device": memory.device,
        "peak_bytes": memory.peak_bytes,
        "capacity_bytes": memory.capacity_bytes,
        "available_bytes": memory.available_bytes,
        "reserved_bytes": memory.reserved_bytes,
        "failed_bytes": memory.failed_bytes,
        "holders": holder_records(memory),
        "pools": [
            {"graph": pool.name or None, "graphs": pool.graphs, "reserved_bytes": pool.reserved_bytes}
            for pool in memory.pools
        ],
    }


def holder_records(memory: Memory) -> list[Record]:
    """Describe the holders, with one more for any part of the peak that was not recorded, so that they add up to it."""
    records: list[Record] = [
        {
            "kind": holder.kind,
            "label": "/".join(holder.path) or None,
            "source": holder.source,
            "pool": holder.pool,
            "bytes": holder.bytes,
        }
        for holder in memory.holders
    ]
    if unrecorded := memory.unrecorded_bytes:
        records.append({"kind": "unrecorded", "label": None, "source": None, "pool": None, "bytes": unrecorded})
    return records
