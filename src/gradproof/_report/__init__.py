"""What every check returns, and the error that it raises. Nothing here imports torch."""

from gradproof._report.errors import GradproofError, closest
from gradproof._report.kinds import Kind
from gradproof._report.report import Finding, Report, ReportBuilder

__all__ = ["Finding", "GradproofError", "Kind", "Report", "ReportBuilder", "closest"]
