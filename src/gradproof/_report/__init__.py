"""What every check returns, and the error that it raises. Nothing here imports torch."""

from gradproof._report.builder import ReportBuilder
from gradproof._report.coverage import Coverage, Item, Part, Phase, Status
from gradproof._report.errors import GradproofError, closest
from gradproof._report.kinds import Kind
from gradproof._report.report import Finding, Report

__all__ = [
    "Coverage",
    "Finding",
    "GradproofError",
    "Item",
    "Kind",
    "Part",
    "Phase",
    "Report",
    "ReportBuilder",
    "Status",
    "closest",
]
