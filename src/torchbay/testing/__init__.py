"""The conformance kit, which tests a backend's interface and compares its results with the CPU."""

from torchbay.testing.comparison import Comparison, Mismatch, compare_with_cpu
from torchbay.testing.report import CheckResult, Report
from torchbay.testing.running.runner import check_accelerator, conformance_tests

__all__ = [
    "CheckResult",
    "Comparison",
    "Mismatch",
    "Report",
    "check_accelerator",
    "compare_with_cpu",
    "conformance_tests",
]
