"""Whatever is frozen, tied, skipped or recomputed, two ranks get one process's gradients."""

from support.jobs import RANKS, check_jobs
from support.ranks import on_ranks

JOBS_PER_LAUNCH = 100


def test_random_jobs(device, pytestconfig):
    seeds = range(pytestconfig.getoption("--jobs"))
    for first in seeds[::JOBS_PER_LAUNCH]:
        on_ranks(RANKS, check_jobs, seeds[first : first + JOBS_PER_LAUNCH], device=device)
