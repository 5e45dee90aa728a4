"""Measures of error, models of rounding and tolerances: functions of tensors that know nothing of models."""
