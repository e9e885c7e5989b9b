"""check: would the job hang?"""

import argparse
from typing import Any

from torch_pgx._job import findings
from torch_pgx._job.conductor import conduct
from torch_pgx._tools import words
from torch_pgx._tools.jobs import job_of

_STATUS = {"clean": 0, "finding": 1, "inconclusive": 2}


def _usual_sample(size: int) -> list[range]:
    """Both ends, where scripts differ, and an even spread, which meets each stage of a pipeline."""
    if size <= 64:
        return [range(size)]
    spread = [range(start := step * size // 32, start + 1) for step in range(32)]
    return [range(16), *spread, range(size - 16, size)]


def run(arguments: argparse.Namespace) -> tuple[dict[str, Any], str, int]:
    size = arguments.world_size
    job = job_of(
        arguments, size, _usual_sample(size) if arguments.ranks is None else arguments.ranks
    )
    outcome = conduct(job, "check")
    if outcome.lacked_ranks and arguments.ranks is None and job.scratch is None:
        job = job_of(arguments, size, [range(2), range(size - 2, size)])  # a deep pipeline
        outcome = conduct(job, "check")
    verdict = "finding" if outcome.finding else "inconclusive" if outcome.problems else "clean"
    report = {
        "verdict": verdict,
        "finding": outcome.finding,
        "problems": outcome.problems,
        "world_size": size,
        "ranks": list(job.sample),
        "steps": outcome.steps,
        "calls": outcome.calls,
        "notes": outcome.notes,
        "redirected": outcome.redirected,
    }
    if outcome.finding:
        headline = findings.spell(outcome.finding)
    elif outcome.problems:
        headline = "Inconclusive."
    else:
        calls, ranks = words.count(outcome.calls, "call"), words.count(len(job.sample), "rank")
        limit = f", up to step {job.steps}" if outcome.steps == job.steps else ""
        headline = f"No finding in {calls} of {ranks}{limit}."
    footer = words.footer(outcome.notes, outcome.redirected)
    return report, words.paragraphs(headline, *outcome.problems, footer), _STATUS[verdict]
