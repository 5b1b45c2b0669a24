"""Compiles in many processes at once, then measures in one at a time, so that no timing is disturbed."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

# "status" is ok, missing, skipped, refused, wrong or failed. All but ok come with a "reason".
Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    case: str
    contender: str
    process: str  # jobs that name the same one share it
    measure: Callable[[], Result]
    warm_up: Callable[[], object] | None = None  # one for a process: its last job's


def problem(status: str, reason: object) -> Result:
    return {"status": status, "reason": str(reason).strip().partition("\n")[0][:300]}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def _serve(pipe: Connection) -> None:
    while True:
        work = pipe.recv()
        try:
            pipe.send(work())
        except Exception as error:  # a peer may raise anything, and the others must still be measured
            traceback.print_exc()
            pipe.send(problem("failed", f"{type(error).__name__}: {error}"))


class Worker:
    def __init__(self, fork: bool = False) -> None:
        context = multiprocessing.get_context("fork") if fork else multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end,))
        self.process.start()
        far_end.close()

    def answer(self, seconds: float) -> Any:
        try:
            return self.pipe.recv() if self.pipe.poll(max(seconds, 0)) else problem("failed", "out of time")
        except (EOFError, OSError):
            return problem("failed", "its process died")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def has_failed(answer: object) -> bool:
    return isinstance(answer, dict) and answer["status"] == "failed"


def run(jobs: list[Job], patience: float) -> Iterator[tuple[Job, Result]]:
    """Yields each job's result. The warm-ups together, and each measurement, get `patience` seconds."""
    warm_ups = {job.process: job.warm_up for job in jobs}
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, usable_cores() // len(warm_ups))))
    workers = {name: Worker() for name in warm_ups}
    try:
        began = time.monotonic()
        for name, warm_up in warm_ups.items():
            workers[name].pipe.send(warm_up or usable_cores)
        failures = {}
        for name, warm_up in warm_ups.items():
            answer = workers[name].answer(began + patience - time.monotonic())
            if has_failed(answer):
                workers.pop(name).stop()
                if warm_up:
                    failures[name] = answer
        print(f"warmed up in {time.monotonic() - began:.0f} s", file=sys.stderr)

        for index, job in enumerate(jobs):
            if job.process in failures:
                yield job, failures[job.process]
                continue
            if job.process not in workers:
                workers[job.process] = Worker()
            workers[job.process].pipe.send(job.measure)
            result = workers[job.process].answer(patience)
            # A CUDA error stays with its process, so the next job gets a new one.
            if has_failed(result) or all(later.process != job.process for later in jobs[index + 1 :]):
                workers.pop(job.process).stop()
            yield job, result
    finally:
        for worker in workers.values():
            worker.stop()
