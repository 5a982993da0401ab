"""What the recipes' benchmarks share: CPU time in alternating rounds, so that all sides meet the same noise."""

import statistics
import time
from collections.abc import Callable


def alternate(rounds: int, **works: Callable[[], object]) -> dict[str, list[float]]:
    """Seconds in each round, after one that warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            start = time.process_time()
            work()
            seconds[name].append(time.process_time() - start)
    return {name: values[1:] for name, values in seconds.items()}


def compare(name: str, plain: Callable[[], object], ours: Callable[[], object], rounds: int) -> None:
    """Prints a table's row: both medians, and their ratio."""
    theirs, mine = map(statistics.median, alternate(rounds, plain=plain, ours=ours).values())
    print(f"| {name} | {theirs * 1e3:,.0f} ms | {mine * 1e3:,.0f} ms | {theirs / mine:.2f}× |", flush=True)
