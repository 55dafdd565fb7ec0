"""Times a function in CPU seconds. It has no dependency, so that a peer's script can import it."""

import time
from collections.abc import Callable, Iterable, Sequence


def measure_each_call(
    function: Callable[..., float], calls: Iterable[Sequence[object]]
) -> tuple[float, list[float]]:
    """Calls `function` twice with each argument list in `calls`.

    Returns:
        The sum of the shorter time of each argument list, and the result for each.
    """
    total_seconds, results = 0.0, []
    for arguments in calls:
        durations = []
        for _ in range(2):
            start_time = time.process_time()
            result = function(*arguments)
            durations.append(time.process_time() - start_time)
        total_seconds += min(durations)
        results.append(float(result))
    return total_seconds, results
