"""Merges the stored runs into each case's latest result. Peers that its run lacks come from other runs."""

from bench.tables import PEERS, Json, card

NOT_RUN = ("missing", "skipped")
OLDER_GPUS_PEERS = ("sdpa-flash", "sdpa-efficient")  # which use no newer instructions than heed under limits


def _library(peer: str) -> str:
    """A library's kernels are recorded together. PyTorch's peers have little in common, so each is alone."""
    package = PEERS[peer].package
    return peer if package == "torch" else package


def _version(record: Json, peer: str) -> str:
    package = PEERS[peer].package
    if package == "torch":
        return f"PyTorch {record['torch'].partition('+')[0]}"
    return f"{package} {record.get('versions', {}).get(package, 'of unknown version')}"


def _with_recorded_peers(name: str, own: Json, others: list[Json]) -> Json:
    """`others` are newest first. A run on the same kind of GPU goes before them all."""
    case = own["cases"][name]
    results = {peer: result for peer, result in case["results"].items() if result["status"] not in NOT_RUN}
    for other in sorted(others, key=lambda other: card(other) != card(own)):
        twin = other["cases"].get(name, {})
        if twin.get("description") != case["description"]:
            continue
        settled = {_library(peer) for peer, result in results.items() if peer != "heed" and "ms" in result}
        for peer, result in twin.get("results", {}).items():
            is_peer = peer in OLDER_GPUS_PEERS if own.get("limits") else peer != "heed"
            if is_peer and "ms" in result and _library(peer) not in settled:
                results[peer] = {**result, "recorded": f"{_version(other, peer)} on {card(other)}"}
    return {**case, "results": results}


def latest(records: list[Json]) -> list[Json]:
    """The runs, newest first, each with only those cases for which no newer run has heed's result."""
    records = sorted(records, key=lambda record: record.get("date", ""), reverse=True)
    of_gpus = [record for record in records if " cores of " not in record["device"]]
    seen, merged = set(), []
    for record in records:
        limits, on_gpu, cases = record.get("limits"), record in of_gpus, {}
        for name, case in record["cases"].items():
            if "heed" in case.get("results", {}) and (name, on_gpu, limits) not in seen:
                seen.add((name, on_gpu, limits))
                cases[name] = _with_recorded_peers(name, record, of_gpus if on_gpu else [])
        merged.append({**record, "cases": cases})
    return merged
