"""Formats the results of the GPU benchmark."""

from jobs import Job, parse_jobs

_DETAIL_COLUMNS = {
    "step ms": "step_ms",
    "peak GiB": "peak_gib",
    "launches": "launches",
    "setup s": "setup_s",
    "first step s": "first_step_s",
    "compilations": "compilations",
    "first loss": "first_loss",
    "last loss": "last_loss",
}
_PAIRED_COLUMNS = ("peak GiB", "first step s", "first loss", "last loss")


def format_table(rows: list[list]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(str(x).ljust(n) for x, n in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def format_status(result: dict) -> str:
    """Returns what went wrong in `result`, or an empty string."""
    if "skipped" in result:
        return f"skipped: {result['skipped']}"
    if "error" in result:
        return f"FAILED: {result['error']}"
    fallback_count = result.get("eager_fallbacks")
    return f"{fallback_count} graphs ran eagerly: see compiler_log" if fallback_count else ""


def format_progress(result: dict) -> str:
    keys = ("step_ms", "peak_gib", "first_step_s", "compilations", "lock_s", "kernel_ms")
    fields = " ".join(f"{key}={result[key]}" for key in keys if key in result)
    return f"{result['mode']} {result['job']} {fields} {format_status(result)}".rstrip()


def _compare_with_fastest_peer(workload: str, results: dict[Job, dict]) -> list:
    timed = {j: r for j, r in results.items() if j.workload == workload and "step_ms" in r}
    ours, eager = (timed.get(Job(workload, name), {}) for name in ("ours", "ours+eager"))
    peers = [job for job in timed if not job.features & {"ours", "float8"}]
    fastest = min(peers, key=lambda job: timed[job]["step_ms"], default=None)
    peer = timed.get(fastest, {})
    keys = [_DETAIL_COLUMNS[name] for name in _PAIRED_COLUMNS]
    return [
        workload,
        *(result.get("step_ms", "-") for result in (ours, eager, peer)),
        fastest.variant if fastest else "-",
        f"{peer['step_ms'] / ours['step_ms']:.2f}x" if ours and peer else "-",
        *(f"{ours.get(key, '-')} / {peer.get(key, '-')}" for key in keys),
    ]


def format_report(records: list[dict]) -> str:
    """Tabulates the latest timed record of each job, then ours against the fastest bf16 peer."""
    results = {parse_jobs(r["job"])[0]: r for r in records if r["mode"] == "timed"}
    workloads = list(dict.fromkeys(job.workload for job in results))
    details = [["job", *_DETAIL_COLUMNS, ""]]
    for job in sorted(results, key=lambda job: (workloads.index(job.workload), job.variant)):
        cells = [results[job].get(key, "-") for key in _DETAIL_COLUMNS.values()]
        details.append([job, *cells, format_status(results[job])[:60]])
    header = ["workload", "ours ms", "eager ms", "peer ms", "peer", "speedup", *_PAIRED_COLUMNS]
    summary = [header, *(_compare_with_fastest_peer(name, results) for name in workloads)]
    devices = {f"{r['device']}, torch {r['torch']}" for r in results.values() if "device" in r}
    sizes = " Toy sizes." if any(result["toy"] for result in results.values()) else ""
    caption = (
        f"{'; '.join(sorted(devices))}.{sizes} The peer is the fastest bf16 variant measured.\n"
        "Speedup is the peer's step time over ours. Pairs are ours / peer.\n"
        "Losses should match, except under tensor parallelism, where each is a partial result."
    )
    return "\n\n".join([format_table(details), caption, format_table(summary)])
