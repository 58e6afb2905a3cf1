"""Results as fio names them, and as text."""

import errno
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kvflash.bench.compare import OURS, Standing
from kvflash.bench.job import Job, Result, Side
from kvflash.core.units import format_size

_PERCENTILES = (50.0, 90.0, 95.0, 99.0, 99.9)


def describe_job(job: Job, result: Result, errors: int) -> dict[str, Any]:
    """All the jobs as one, as under fio's `group_reporting`."""
    return {
        "jobname": "kvflash",
        "error": errno.EIO if errors else 0,
        "total_err": errors,
        "job options": {
            "rw": job.rw,
            "bs": str(job.block_bytes),
            "size": str(job.size_bytes),
            "iodepth": str(job.iodepth),
            "numjobs": str(job.numjobs),
            "ioengine": result.ioengine,
            "direct": str(int(result.direct)),
        },
        "read": _describe_side(result.read, result),
        "write": _describe_side(result.write, result),
        "usr_cpu": 100 * result.user_s / result.elapsed_s,
        "sys_cpu": 100 * result.system_s / result.elapsed_s,
        "cpu_s_per_gb": result.cpu_s_per_gb,
    }


def describe_baselines(standings: Mapping[str, Standing]) -> list[dict[str, Any]]:
    ours = standings[OURS].median.bytes_per_s
    return [
        {
            "name": name,
            "settings": standing.settings,
            "bw_bytes": round(standing.median.bytes_per_s),
            "cpu_s_per_gb": standing.median.cpu_s_per_gb,
            "ratio": ours / max(1, standing.median.bytes_per_s),
        }
        for name, standing in standings.items()
        if name != OURS
    ]


def as_text(report: Mapping[str, Any]) -> Iterator[str]:
    (job,) = report["jobs"]
    options = job["job options"] | {
        n: format_size(int(job["job options"][n])) for n in ("bs", "size")
    }
    yield "kvflash: " + ", ".join(f"{name}={value}" for name, value in options.items())
    for name in ("read", "write"):
        if (side := job[name])["io_bytes"]:
            yield (
                f"  {name}: IOPS={side['iops']:.0f}, BW={side['bw_bytes'] / 1e6:.0f} MB/s "
                f"({format_size(side['io_bytes'])} in {side['runtime']} ms)"
            )
            latencies = [(f"p{float(p):g}", ns) for p, ns in side["clat_ns"]["percentile"].items()]
            latencies.append(("max", side["clat_ns"]["max"]))
            yield "    clat (usec): " + ", ".join(f"{p}={ns / 1e3:.0f}" for p, ns in latencies)
    yield (
        f"  cpu: usr={job['usr_cpu']:.1f}%, sys={job['sys_cpu']:.1f}%, "
        f"{job['cpu_s_per_gb']:.3f} s/GB"
    )
    if baselines := report.get("baselines"):
        yield f"\n{'baseline':<12}{'MB/s':>8}{'CPU s/GB':>10}{'kvflash / it':>14}  settings"
        for row in baselines:
            yield (
                f"{row['name']:<12}{row['bw_bytes'] / 1e6:>8.0f}{row['cpu_s_per_gb']:>10.3f}"
                f"{row['ratio']:>14.2f}  {row['settings']}"
            )


def _describe_side(side: Side, result: Result) -> dict[str, Any]:
    nbytes, latencies = side.blocks * result.block_bytes, np.array(side.latencies_ns or [0])
    return {
        "io_bytes": nbytes,
        "bw_bytes": round(nbytes / result.elapsed_s),
        "bw": round(nbytes / result.elapsed_s / 1024),
        "iops": side.blocks / result.elapsed_s,
        "total_ios": side.blocks,
        "runtime": round(result.elapsed_s * 1e3) if side.blocks else 0,
        "clat_ns": {
            "min": int(latencies.min()),
            "max": int(latencies.max()),
            "mean": float(latencies.mean()),
            "stddev": float(latencies.std()),
            "N": len(side.latencies_ns),
            "percentile": {f"{p:f}": int(np.percentile(latencies, p)) for p in _PERCENTILES},
        },
    }
