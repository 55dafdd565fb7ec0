"""Evaluates methods on datasets, and reports the results."""

from saljax.evaluation.api import compare, evaluate
from saljax.evaluation.naming import parse_named_source
from saljax.evaluation.reports.examples import sample_by_difficulty
from saljax.evaluation.reports.results import Results
from saljax.scoring.result import Result
