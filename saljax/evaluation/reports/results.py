"""The list of results that an evaluation returns."""

from collections.abc import Iterable, Sequence

from saljax.evaluation.reports.tables import format_text_table
from saljax.scoring.metric_registry import DEFAULT_METRICS, Metric, resolve_metrics
from saljax.scoring.result import Result


class Results(list[Result]):
    """Holds the result of each method on each dataset. `str()` formats them as a table.

    Attributes:
        columns: The metrics that the tables show. If it is empty, each table uses its default.
    """

    def __init__(
        self, results: Iterable[Result] = (), columns: Sequence[str | Metric] = ()
    ) -> None:
        """Creates a list of `results`, whose tables show the metrics `columns`."""
        super().__init__(results)
        self.columns = resolve_metrics(columns)

    def __str__(self) -> str:
        return format_text_table(self, self.get_columns()) if self else ""

    def get_columns(self) -> Sequence[Metric]:
        """Returns `columns`, or all default metrics if that is empty."""
        return self.columns or DEFAULT_METRICS

    def group_by_dataset(self) -> dict[str, list[Result]]:
        """Returns the results on each dataset, keyed by its name, in their original order."""
        names = dict.fromkeys(result.dataset for result in self)
        return {name: [result for result in self if result.dataset == name] for name in names}
