"""Every threshold that can change a verdict, each with its reason. No check has one of its own.

This file has the rules that all checks share. The modules beside it say how each kind of evidence is judged by them.
"""

EXACT = 1e-10
"""Two runs of one formula in the float64 shadow agree to about 1e-14, so a larger relative error is another formula."""

SEVEN_DIGIT_CONSTANT = 2e-6
"""Kernels write constants such as sqrt(2/pi) to seven digits, so a right formula may be this far off."""
